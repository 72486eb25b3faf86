"""What a gunicorn master advertises and checks, given the addresses that it listens on."""

import ipaddress
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from discovery import ConfigError, Instance
from discovery.toolkit import join_address

Bind = tuple[str, int]

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@attrs.frozen
class Wish:
    """What `gunicorn.install` was asked to register and check, before the binds are known."""

    register: Instance | str
    ports: Mapping[str, int]
    check: str | None

    def instance(self, binds: Sequence[Bind]) -> Instance:
        if isinstance(self.register, Instance):
            return attrs.evolve(self.register, ports={**self.register.ports, **self.ports})
        host, port = _best(binds, f"register={self.register!r}")
        return Instance(self.register, host, port, ports=self.ports)

    def check_url(self, binds: Sequence[Bind], *, tls: bool) -> str | None:
        if self.check is None or not self.check.startswith("/"):
            return self.check
        if tls:
            raise ConfigError(
                "gunicorn serves TLS, so check= needs a URL that fits its certificate"
            )
        port = self.instance(binds).port
        host, port = _best([each for each in binds if each[1] == port] or binds, "a path as check=")
        return f"http://{join_address(_LOOPBACK.get(host, host), port)}{self.check}"


def binds_of(server: Any) -> list[Bind]:
    """The TCP addresses that a gunicorn master listens on, or that its workers will."""
    if server.LISTENERS:
        names = (listener.getsockname() for listener in server.LISTENERS)
        return [name[:2] for name in names if isinstance(name, tuple)]
    # With `reuse_port`, gunicorn 24 and later leave the binding to each worker.
    wanted = [each for each in server.cfg.address if isinstance(each, tuple)]
    try:
        return [
            (host if ":" in host else socket.gethostbyname(host), port) for host, port in wanted
        ]
    except OSError as error:
        raise ConfigError(f"a host in gunicorn's bind cannot be resolved: {error}") from None


def listens_on(instance: Instance, binds: Sequence[Bind]) -> bool:
    """Whether a bind covers the instance's address. If none does, a proxy may still lead here."""
    return any(
        port == instance.port and host in (instance.host, *_LOOPBACK) for host, port in binds
    )


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _best(binds: Sequence[Bind], what: str) -> Bind:
    if not binds:
        raise ConfigError(
            f"{what} needs a TCP port, but gunicorn is bound only to a unix socket. Add a bind, or"
            " give an Instance with the address of the proxy in front, and a URL to check."
        )
    return min(binds, key=lambda bind: is_loopback(bind[0]))
