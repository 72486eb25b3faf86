"""What the requests adapter and the httpx transports have in common."""

import contextlib
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import NamedTuple, TypeVar

from discovery import (
    AccessDenied,
    Balancer,
    Client,
    ConfigError,
    DiscoveryError,
    Instance,
    NoInstances,
    NotReady,
    Refused,
    ServiceWatcher,
    State,
)
from discovery.backend import Service
from discovery.toolkit import PerProcess

from ._calls import Fault, Options, Route

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
MAX_SERVICES = 256  # a redirect can name any service, and each watch costs a thread
LISTING_PAUSE = 1.0  # seconds between listings of the services; longer if a listing is slow

started_by_calls: "weakref.WeakSet[ServiceWatcher]" = weakref.WeakSet()

T = TypeVar("T")


def fault_of_status(status: int) -> Fault:
    """Classify an HTTP status of 500 or more."""
    return Fault.UNABLE if status in (502, 503, 504) else Fault.ERROR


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
        """Return the `Host` header. By default `_` becomes `-`, as Django and others refuse `_`."""
        return self.host_header(instance) if self.host_header else netloc.replace("_", "-")

    def mend_redirect(self, headers: MutableMapping[str, str], netloc: str) -> None:
        """Restore the `_` in a `Location` that the server built from our altered `Host` header."""
        if "_" in netloc and not self.host_header and (location := headers.get("Location")):
            sent = re.escape(netloc.replace("_", "-"))
            headers["Location"] = re.sub(
                f"^(https?:|)//{sent}(?=[/?#]|$)", lambda at: f"{at[1]}//{netloc}", location
            )


class HostRoute(Route):
    """The route to the service that a URL names.

    A URL's host arrives in lower case, so the route may have to look up the name's real spelling.
    """

    def __init__(self, client: Client, name: str, given: Balancer | None, options: Options) -> None:
        self._client = client
        self._name = name
        self._listing: PerProcess[threading.Lock] = PerProcess(lambda parent: threading.Lock())
        self._listed: list[str] = []
        self._list_at = 0.0
        super().__init__(self._open_watcher, given, options)

    def _recover(self, error: DiscoveryError, *, may_block: bool) -> None:
        super()._recover(error, may_block=may_block)
        is_missing = isinstance(error, NoInstances | NotReady | AccessDenied)
        # A service that has worked and then empties must not lose its calls to another spelling.
        if is_missing and may_block and not (self._given or self._has_worked):
            self._respell()

    def _open_watcher(self) -> ServiceWatcher:
        if Service(self._name) not in self._client.watchers:
            started_by_calls.add(self._client.watch_service(self._name))
        return self._client.watch_service(self._name)

    def _respell(self) -> None:
        with self._listing.get():
            lower = self._name.lower()
            names = {each for each in self._known_names() if each.lower() == lower}
            if len(names) > 1 and self._name not in names:
                spellings = " and ".join(map(repr, sorted(names)))
                raise ConfigError(f"{spellings} differ only in case: choose one with balancers=")
            if names and self._name not in names:
                self._name = names.pop()
                self.balancer = self._find_balancer()

    def _known_names(self) -> list[str]:
        """Return the registry's service names, or failing that, those which the client watches."""
        started = time.monotonic()
        if started >= self._list_at and self._open_watcher().status.state is State.LIVE:
            self._listed = []
            with contextlib.suppress(DiscoveryError):
                self._listed = self._client.services()
            self._list_at = started + max(LISTING_PAUSE, 20 * (time.monotonic() - started))
        watched = (each.name for each in self._client.watchers if isinstance(each, Service))
        return self._listed or [each for each in watched if each != self._name]


class Router:
    """Finds the service in a URL's host, and keeps a route to each."""

    def __init__(
        self,
        client: Client,
        suffix: str,
        balancers: Mapping[str, Balancer] | None,
        options: Options,
    ) -> None:
        self._client = client
        self._suffix = "." + suffix.strip(".").lower() if suffix.strip(".") else ""
        self._given = {name.lower(): each for name, each in (balancers or {}).items()}
        self._options = options
        self._routes: dict[str, Route] = {}

    def service_of(self, host: str) -> str | None:
        host = host.lower().removesuffix(".")
        return host.removesuffix(self._suffix) or None if host.endswith(self._suffix) else None

    def route(self, service: str) -> Route:
        if route := self._routes.get(service):
            return route
        if service not in self._given and len(self._routes.keys() - self._given) >= MAX_SERVICES:
            raise Refused(f"cannot call {service!r}: URLs may name up to {MAX_SERVICES} services")
        route = HostRoute(self._client, service, self._given.get(service), self._options)
        return self._routes.setdefault(service, route)


def shallow_copy(value: T) -> T:
    """Like `copy.copy`, which is several times slower and drops the body of an httpx request."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin
