"""Finding this host's address, to replace a wildcard. At most a DNS query is sent to do so."""

import contextlib
import functools
import socket

import attrs

from .._config import Address, as_address, choose_address, is_wildcard
from .._model import Instance, join_address
from .._threads import start_thread
from ..backend import Backend


def as_advertised(backend: Backend, instance: Instance) -> Instance:
    """Return the instance with this host's address for a wildcard, in its host and default id."""
    if not is_wildcard(instance.host):
        return instance
    registries = [endpoint.host for endpoint in backend.endpoints]
    advertise = backend.settings.advertise
    resolves = functools.partial(_resolves, timeout=backend.settings.timeout)
    host = choose_address(instance.host, advertise, registries, _interfaces(), _route, resolves)
    id = join_address(host, instance.port) if instance.id == instance.address else instance.id
    return attrs.evolve(instance, host=host, id=id)


def _interfaces() -> dict[str, list[Address]]:
    import ifaddr  # imported late, because loading it runs a program to find the C library

    found = {}
    for adapter in ifaddr.get_adapters():
        texts = (each.ip if isinstance(each.ip, str) else each.ip[0] for each in adapter.ips)
        found[adapter.nice_name] = [address for text in texts if (address := as_address(text))]
    return found


def _route(destination: Address) -> Address | None:
    """Return the local address that routes to `destination`. A UDP connect sends no packet."""
    family = socket.AF_INET if destination.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((str(destination), 9))
        return as_address(sock.getsockname()[0])
    return None


def _resolves(name: str, timeout: float) -> bool:
    """Whether the name resolves in time. `getaddrinfo` has no timeout, so it runs on a thread."""
    found: list[object] = []

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            found.extend(socket.getaddrinfo(name, None))

    start_thread("lookup", look_up).join(timeout)
    return bool(found)
