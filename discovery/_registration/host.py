"""What a wildcard host stands for. Finding out sends no packet."""

import contextlib
import socket

import attrs

from .._config import Address, as_address, choose_address, is_wildcard
from .._model import Instance, join_address
from ..backend import Backend


def as_advertised(backend: Backend, instance: Instance) -> Instance:
    """The instance with this host's address in place of a wildcard, in its default id too."""
    if not is_wildcard(instance.host):
        return instance
    registries = [endpoint.host for endpoint in backend.endpoints]
    advertise = backend.settings.advertise
    host = choose_address(instance.host, advertise, registries, _interfaces(), _route)
    id = join_address(host, instance.port) if instance.id == instance.address else instance.id
    return attrs.evolve(instance, host=host, id=id)


def _interfaces() -> dict[str, list[Address]]:
    import ifaddr  # late, because loading it runs a program to find the C library

    found = {}
    for adapter in ifaddr.get_adapters():
        texts = (each.ip if isinstance(each.ip, str) else each.ip[0] for each in adapter.ips)
        found[adapter.nice_name] = [address for text in texts if (address := as_address(text))]
    return found


def _route(destination: Address) -> Address | None:
    """Connecting a UDP socket only consults the routing table."""
    family = socket.AF_INET if destination.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((str(destination), 9))
        return as_address(sock.getsockname()[0])
    return None
