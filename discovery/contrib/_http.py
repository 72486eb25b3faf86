"""What the requests adapter and the httpx transport have in common."""

import enum
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping

from discovery import Balancer, Client, ConfigError, Instance, Refused, ServiceWatcher
from discovery.backend import Service
from discovery.toolkit import parse_count

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
FAILING = frozenset({502, 503, 504})  # other errors are about the request, not the instance
MAX_SERVICES = 256  # a redirect can name any service, and each watch costs a thread

started_by_calls: "weakref.WeakSet[ServiceWatcher]" = weakref.WeakSet()


class Fault(enum.Enum):
    NOT_SENT = enum.auto()
    MAYBE_SENT = enum.auto()


def may_retry(fault: Fault, method: str, rewind: Callable[[], bool]) -> bool:
    return fault is Fault.NOT_SENT or (method.upper() in IDEMPOTENT and rewind())


class Router:
    def __init__(
        self,
        client: Client,
        suffix: str,
        balancers: Mapping[str, Balancer] | None,
        attempts: int,
        max_age: float | None,
    ) -> None:
        if not isinstance(client, Client):
            raise ConfigError(f"expected a discovery.Client, not {client!r}")
        self._client = client
        self._suffix = "." + suffix.strip(".").lower() if suffix.strip(".") else ""
        self._balancers = {name.lower(): each for name, each in (balancers or {}).items()}
        self._attempts = parse_count("attempts", attempts)
        self._max_age = max_age
        self._seen: set[str] = set()

    def service_of(self, host: str) -> str | None:
        host = host.lower().removesuffix(".")
        return host.removesuffix(self._suffix) or None if host.endswith(self._suffix) else None

    def balancer(self, service: str) -> Balancer:
        if service in self._balancers:
            return self._balancers[service]
        if service not in self._seen and len(self._seen) >= MAX_SERVICES:
            raise Refused(f"URLs have named {MAX_SERVICES} services; {service!r} is one too many")
        if service not in self._seen:
            self._seen.add(service)
            if Service(service) not in self._client.watchers:
                started_by_calls.add(self._client.watch_service(service))
        return self._client.watch_service(service).balancer

    def tries(self, balancer: Balancer, key: str | bytes | None) -> Iterator[tuple[Instance, bool]]:
        """The instances to try, each with whether it is the last."""
        candidates = balancer.candidates(key, max_age=self._max_age)
        instances = list(itertools.islice(candidates, self._attempts))
        return ((instance, instance is instances[-1]) for instance in instances)
