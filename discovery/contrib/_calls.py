"""Choosing an instance, retrying and ejecting: the rules of the HTTP and gRPC clients."""

import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

import attrs

from discovery import Balancer, Client, ConfigError, Instance, NoInstances
from discovery.toolkit import PerProcess, parse_count, parse_seconds

from ._pool import Lease, Pool

C = TypeVar("C")


class Fault(enum.Enum):
    NOT_SENT = enum.auto()
    MAYBE_SENT = enum.auto()


@attrs.frozen
class Rules:
    port: str | int | None
    attempts: int
    max_age: float | None

    @classmethod
    def of(
        cls, client: Client, port: str | int | None, attempts: int, max_age: float | None
    ) -> "Rules":
        if not isinstance(client, Client):
            raise ConfigError(f"expected a discovery.Client, not {client!r}")
        if isinstance(port, str) and not port.strip().isdecimal():
            Instance("checked", "host", 1, ports={port: 1})  # raises if it is no name for a port
        elif port is not None:
            port = parse_count("port", port, 65535)
        oldest = None if max_age is None else parse_seconds("max_age", max_age)
        return cls(port, parse_count("attempts", attempts), oldest)

    def default_balancer(self, client: Client, service: str) -> Balancer:
        watcher = client.watch_service(service)
        return Balancer(watcher, port=self.port) if isinstance(self.port, str) else watcher.balancer

    def port_of(self, instance: Instance) -> int | None:
        if isinstance(self.port, str):
            return instance.ports.get(self.port)
        return self.port or instance.port


class Route(Generic[C]):
    """The way to one service. Each process has its own connections, of the type `C`."""

    def __init__(self, rules: Rules, close: Callable[[C], object]) -> None:
        self.rules = rules
        self.pools: PerProcess[Pool[C]] = PerProcess(lambda parent: Pool(close))

    def call(
        self, balancer: Balancer, key: str | bytes | None, timeout: float | None = None
    ) -> "Call[C]":
        """Raises a `DiscoveryError` if there is nothing to call."""
        candidates = balancer.candidates(key, max_age=self.rules.max_age, timeout=timeout)
        pool = self.pools.get()
        pool.keep_only(balancer.eligible, self.rules.port_of)
        return Call(balancer, self.rules, pool, candidates)


class Call(Generic[C]):
    """One call, on its way through the candidates. `instance` and `port` are the current try's.

    The caller reports each try by `attempt` or `retry`, and at last calls `finish`.
    """

    def __init__(
        self, balancer: Balancer, rules: Rules, pool: Pool[C], candidates: Iterator[Instance]
    ) -> None:
        self._balancer = balancer
        self._rules = rules
        self._pool = pool
        self._candidates = candidates
        self._tries = 0
        self._lease: Lease[C] | None = None
        if not self._advance():
            raise NoInstances(f"none of the balancer's instances has a port named {rules.port!r}")

    def connection(self, variant: Hashable, connect: Callable[[], C]) -> C:
        """The pool's connection for this try. It stays open until the try is over."""
        self._lease = self._pool.take(self.instance, self.port, variant, connect)
        return self._lease.connection

    def retry(self, fault: Fault, repeatable: Callable[[], bool]) -> bool:
        """Count a failure of the instance, and go on to the next if that is safe."""
        self.attempt.fail()
        allowed = self._tries < self._rules.attempts
        return allowed and (fault is Fault.NOT_SENT or repeatable()) and self._advance()

    def finish(self) -> None:
        """A try that has not been reported says nothing about its instance."""
        self.attempt.cancel()
        self._release()

    def _advance(self) -> bool:
        for instance in self._candidates:
            if port := self._rules.port_of(instance):
                self._release()
                self.instance, self.port = instance, port
                self.attempt = self._balancer.attempt(instance, retry=self._tries > 0)
                self._tries += 1
                return True
        return False

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            self._pool.give_back(lease)
