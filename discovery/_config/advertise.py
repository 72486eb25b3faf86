"""Choosing the address by which others reach this host, given its interfaces and routes."""

import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence

from .._model import ConfigError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Route = Callable[[Address], Address | None]
"""A function that returns the local address from which a destination would be reached."""

# No host has these addresses, so only a default route leads to them.
_ELSEWHERE = [ipaddress.ip_address("2001:db8:ffff::1"), ipaddress.ip_address("203.0.113.255")]
_is_dns_name = re.compile(r"(?:[\w-]+\.)+[A-Za-z][\w-]*\.?").fullmatch
_is_one_word = re.compile(r"(?!0x)[\w-]*[A-Za-z][\w-]*").fullmatch
_is_zeros = re.compile(r"(0x)?0+(\.(0x)?0+){0,3}", re.IGNORECASE).fullmatch
# The bridges of container and virtual machine managers, which have the same address on every host.
_is_host_only = re.compile(
    r"(docker|cni|cbr|podman|cni-podman|nerdctl|virbr|lxcbr|lxdbr|incusbr|vboxnet|vmnet)\d+"
    r"|docker_gwbridge|br-[0-9a-f]{12}|nomad"
).fullmatch
_REMEDY = "Give the instance a host, or set advertise= to an address, an interface or a network."


def as_address(text: str) -> Address | None:
    try:
        return ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        return None


def is_wildcard(host: str) -> bool:
    """Whether `host` is `0.0.0.0` or `::`, in any spelling that a socket accepts."""
    if ":" not in host:
        return bool(_is_zeros(host))
    address = as_address(host)
    return isinstance(address, ipaddress.IPv6Address) and not int(address.ipv4_mapped or address)


def choose_address(
    wildcard: str,
    advertise: str | None,
    registries: Sequence[str],
    interfaces: Mapping[str, Sequence[Address]],
    route: Route,
    resolves: Callable[[str], bool] = lambda name: False,
) -> str:
    """Choose the address to advertise for `wildcard`. `0.0.0.0` needs IPv4; `::` prefers IPv6."""
    if advertise and advertise not in interfaces and "/" not in advertise:
        return _given(advertise, interfaces, resolves)
    versions = (6, 4) if ":" in wildcard else (4,)
    pool = [each for each in _pool(advertise, interfaces) if each.version in versions]
    pool = [each for each in dict.fromkeys(pool) if not (each.version == 6 and each.is_link_local)]
    # The route to a registry on another host is the best evidence of the fleet's network.
    for destination in filter(None, [*map(as_address, registries), *_ELSEWHERE]):
        if not destination.is_loopback and (source := route(destination)) in pool:
            return str(source)
    pool = [each for each in pool if each.version == max(other.version for other in pool)]
    if len(pool) == 1 or (pool and advertise in interfaces):
        return str(pool[0])
    where = f"advertise={advertise}" if advertise else "this host"
    if pool:
        found = ", ".join(map(str, pool))
        raise ConfigError(
            f"{where} has several addresses ({found}), and no route prefers one. {_REMEDY}"
        )
    kind = "address" if len(versions) > 1 else "IPv4 address"
    raise ConfigError(f"{where} has no {kind} to use in place of {wildcard}. {_REMEDY}")


def _given(
    advertise: str, interfaces: Mapping[str, object], resolves: Callable[[str], bool]
) -> str:
    """Check an `advertise=` that names a host. With port forwarding it need not be local."""
    if (address := as_address(advertise)) and not is_wildcard(advertise):
        return str(address)
    if _is_dns_name(advertise) or advertise == "localhost":
        return advertise
    # One word is a container's name if it resolves, and otherwise more likely a mistyped interface.
    if _is_one_word(advertise) and resolves(advertise):
        return advertise
    raise ConfigError(
        f"advertise={advertise} is no address that others can dial, no network such as 10.0.0.0/8,"
        " no name that resolves, and none of this host's interfaces:"
        f" {', '.join(sorted(interfaces))}"
    )


def _pool(advertise: str | None, interfaces: Mapping[str, Sequence[Address]]) -> Sequence[Address]:
    if not advertise:
        shared = [
            each for name in interfaces if not _is_host_only(name) for each in interfaces[name]
        ]
        return [each for each in shared if not (each.is_loopback or each.is_link_local)]
    if advertise in interfaces:
        return interfaces[advertise]
    try:
        network = ipaddress.ip_network(advertise, strict=False)
    except ValueError:
        raise ConfigError(f"advertise={advertise} is no network, such as 10.0.0.0/8") from None
    return [each for addresses in interfaces.values() for each in addresses if each in network]
