"""What the requests adapter and the httpx transport have in common."""

import re
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from discovery import Balancer, Client, Closed, Instance, Refused, ServiceWatcher
from discovery.backend import Service

from ._calls import Call, Route, Rules

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
FAILING = frozenset({502, 503, 504})  # other errors are about the request, not the instance
MAX_SERVICES = 256  # a redirect can name any service, and each watch costs a thread

started_by_calls: "weakref.WeakSet[ServiceWatcher]" = weakref.WeakSet()


class Closeable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closeable)


class Naming(NamedTuple):
    """How a request addresses one instance. Each function is the application's, or None."""

    server_name: Callable[[Instance], str] | None
    host_header: Callable[[Instance], str] | None
    tls: Callable[[Instance], object] | None

    def scheme(self, instance: Instance, asked: str) -> str:
        return "https" if self.tls and self.tls(instance) else asked

    def certified_name(self, instance: Instance, host: str) -> str:
        return self.server_name(instance) if self.server_name else host

    def host(self, instance: Instance, netloc: str) -> str:
        """A service's name may have `_`, which Django and others refuse in a `Host` header."""
        return self.host_header(instance) if self.host_header else netloc.replace("_", "-")

    def mend_redirect(self, headers: MutableMapping[str, str], netloc: str) -> None:
        """A server builds a `Location` from the `Host` that it got, which names no service."""
        if "_" in netloc and not self.host_header and (location := headers.get("Location")):
            sent = re.escape(netloc.replace("_", "-"))
            headers["Location"] = re.sub(
                f"^(https?:|)//{sent}(?=[/?#]|$)", lambda at: f"{at[1]}//{netloc}", location
            )


class Router(Generic[C]):
    """Finds the service in a URL's host, and keeps a route to each."""

    def __init__(
        self, client: Client, suffix: str, balancers: Mapping[str, Balancer] | None, rules: Rules
    ) -> None:
        self._client = client
        self._suffix = "." + suffix.strip(".").lower() if suffix.strip(".") else ""
        self._given = {name.lower(): each for name, each in (balancers or {}).items()}
        self._rules = rules
        self._routes: dict[str, tuple[Balancer, Route[C]]] = {}

    def service_of(self, host: str) -> str | None:
        host = host.lower().removesuffix(".")
        return host.removesuffix(self._suffix) or None if host.endswith(self._suffix) else None

    def call(self, service: str, key: str | bytes | None) -> Call[C]:
        """Raises a `DiscoveryError` if there is nothing to call."""
        balancer, route = self._routes.get(service) or self._open(service)
        try:
            return route.call(balancer, key)
        except Closed:  # someone has closed the watcher, and the client has another
            self._routes[service] = (balancer := self._balancer(service)), route
            return route.call(balancer, key)

    def close(self) -> None:
        for _, route in list(self._routes.values()):
            for connection in route.pools.get().drain():
                connection.close()

    def _open(self, service: str) -> tuple[Balancer, Route[C]]:
        if service not in self._given and len(self._routes.keys() - self._given) >= MAX_SERVICES:
            raise Refused(f"URLs have named {MAX_SERVICES} services; {service!r} is one too many")
        route: Route[C] = Route(self._rules, lambda connection: connection.close())
        return self._routes.setdefault(service, (self._balancer(service), route))

    def _balancer(self, service: str) -> Balancer:
        if service in self._given:
            return self._given[service]
        if Service(service) not in self._client.watchers:
            started_by_calls.add(self._client.watch_service(service))
        return self._rules.default_balancer(self._client, service)


def shallow_copy(value: T) -> T:
    """`copy.copy` takes several times as long, and for an httpx request drops the body."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin
