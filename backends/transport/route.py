"""What it takes to dial an endpoint."""

import ssl
from typing import NamedTuple

from discovery.backend import Endpoint
from discovery.toolkit import join_address

from .names import Resolver
from .tls import Tls


class Route(NamedTuple):
    endpoint: Endpoint
    resolver: Resolver
    timeout: float
    """The seconds allowed for the whole dial: the lookup, TCP, TLS and the server's greeting."""
    tls: ssl.SSLContext | None
    server_name: str

    @property
    def authority(self) -> bytes:
        """The value of HTTP's `Host` header."""
        if self.endpoint.transport == "unix":
            return b"localhost"
        host = self.server_name if self.server_name.isascii() else _to_ascii(self.server_name)
        return join_address(host, self.endpoint.port).encode()


def _to_ascii(name: str) -> str:
    return name.encode("idna").decode()


class Routes:
    """Makes a client's routes. Each new route rereads the TLS files, but reuses the resolver."""

    def __init__(self, tls: Tls, protocol: str, timeout: float) -> None:
        self._tls = tls
        self._protocol = protocol
        self._timeout = timeout
        self._resolvers: dict[Endpoint, Resolver] = {}

    def to(self, endpoint: Endpoint) -> Route:
        resolver = self._resolvers.setdefault(endpoint, Resolver(endpoint))
        if endpoint.transport != "https":
            return Route(endpoint, resolver, self._timeout, None, endpoint.host)
        context = self._tls.context()
        context.set_alpn_protocols([self._protocol])
        name = self._tls.server_name or endpoint.host
        return Route(endpoint, resolver, self._timeout, context, name)
