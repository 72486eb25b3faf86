"""Choosing an instance, retrying and reporting: what the HTTP and gRPC clients have in common."""

import enum
import inspect
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

import attrs

from discovery import (
    Attempt,
    Balancer,
    Client,
    Closed,
    ConfigError,
    DiscoveryError,
    Instance,
    NoInstances,
    ServiceWatcher,
)
from discovery.toolkit import parse_count, parse_seconds

from ._pool import Key, Lease, Pool

log = logging.getLogger("discovery")

C = TypeVar("C")
OnAttempt = Callable[[Attempt], object]


class Fault(enum.Enum):
    """How a try failed. This decides whether it is retried, and counts against its instance."""

    NOT_SENT = enum.auto()
    BROKEN = enum.auto()
    """The connection was closed or reset before any answer."""
    SILENT = enum.auto()
    """No answer came in time."""
    UNABLE = enum.auto()
    """The instance said that it cannot serve, or its answer broke off."""
    ERROR = enum.auto()
    """The instance answered with an error for which the request may be to blame."""


@attrs.frozen
class Options:
    port: str | int | None
    attempts: int
    max_age: float | None
    on_attempt: OnAttempt | None

    @classmethod
    def of(
        cls,
        client: Client,
        port: str | int | None,
        attempts: int,
        max_age: float | None,
        on_attempt: OnAttempt | None,
    ) -> "Options":
        if not isinstance(client, Client):
            raise ConfigError(f"expected a discovery.Client, not {client!r}")
        if isinstance(port, str) and not port.strip().isdecimal():
            Instance("checked", "host", 1, ports={port: 1})  # raises for an invalid port name
        elif port is not None:
            port = parse_count("port", port, 65535)
        is_plain = callable(on_attempt) and not inspect.iscoroutinefunction(on_attempt)
        if on_attempt is not None and not is_plain:
            raise ConfigError(f"on_attempt must be a plain function, not {on_attempt!r}")
        oldest = None if max_age is None else parse_seconds("max_age", max_age)
        return cls(port, parse_count("attempts", attempts), oldest, on_attempt)

    def port_of(self, instance: Instance) -> int | None:
        if isinstance(self.port, str):
            return instance.ports.get(self.port)
        return self.port or instance.port

    def report(self, attempt: Attempt) -> None:
        if self.on_attempt:
            try:
                self.on_attempt(attempt)
            except Exception:
                log.exception("on_attempt=%r raised", self.on_attempt)


class Route:
    """Finds a service's instances, with the application's balancer or else the watcher's."""

    def __init__(
        self, watch: Callable[[], ServiceWatcher], given: Balancer | None, options: Options
    ) -> None:
        self.options = options
        self._watch = watch
        self._given = given
        self._has_worked = False
        self.balancer = self._find_balancer()

    def tiers(
        self, key: str | bytes | None, timeout: float | None
    ) -> tuple[Iterator[Instance], Iterator[Instance]]:
        """Return the instances to try, and their reserve. Raises a `DiscoveryError` if none."""
        balancer, max_age = self.balancer, self.options.max_age
        try:
            found = balancer.tiers(key, max_age=max_age, timeout=timeout)
        except DiscoveryError as error:
            self._recover(error, may_block=timeout is None)
            if self.balancer is balancer:
                raise
            found = self.balancer.tiers(key, max_age=max_age, timeout=timeout)
        self._has_worked = True
        return found

    def _recover(self, error: DiscoveryError, *, may_block: bool) -> None:
        """Switch to another balancer, if that could cure the error."""
        if isinstance(error, Closed):  # someone has closed the watcher, so get the client's new one
            self.balancer = self._find_balancer()

    def _find_balancer(self) -> Balancer:
        if self._given:
            return self._given
        watcher, port = self._watch(), self.options.port
        return Balancer(watcher, port=port) if isinstance(port, str) else watcher.balancer


class Call(Generic[C]):
    """One call to a service, which tries instances in turn over connections of the type `C`.

    Each try starts with `begin`, and ends with `succeed`, `fail` or `retry`. `finish` comes last.
    """

    def __init__(
        self,
        route: Route,
        pool: Pool[C],
        key: str | bytes | None,
        timeout: float | None = None,
        report: Callable[[Attempt], None] | None = None,
    ) -> None:
        """Raises a `DiscoveryError` if there is nothing to call."""
        self._candidates, self._reserve = route.tiers(key, timeout)
        self._balancer, self._options = route.balancer, route.options
        self._pool = pool
        self._has_key = key is not None
        self._report = route.options.on_attempt and (report or route.options.report)
        self._ahead: list[tuple[Instance, int]] = []
        self._tries = 0
        self._is_trying = False
        self._held: dict[Key, Lease[C]] = {}
        self._lease: Lease[C] | None = None
        self._began_at = self._distrust_before = 0.0
        pool.keep_only(self._balancer.eligible, self._options.port_of)
        if not self.peek():
            port = self._options.port
            raise NoInstances(f"none of the balancer's instances has a port named {port!r}")

    def peek(self, index: int = 0) -> tuple[Instance, int] | None:
        """Return the untried instance at `index` and its port, or None if there are no more."""
        while len(self._ahead) <= index:
            first, second = self._candidates, self._reserve
            if 0 < self._tries + len(self._ahead) == self._options.attempts - 1:
                first, second = second, first  # the last retry goes to a fallback
            if (instance := next(first, None) or next(second, None)) is None:
                return None
            if port := self._options.port_of(instance):
                self._ahead.append((instance, port))
        return self._ahead[index]

    def begin(self, index: int = 0, *, timed: bool = True) -> None:
        """Start a try at the instance `peek(index)`, and set `instance`, `port` and `attempt`."""
        if self._is_trying:
            self._end_try(None)
        self.instance, self.port = self._ahead.pop(index)
        self.attempt = self._balancer.attempt(self.instance, retry=self._tries > 0, timed=timed)
        self._tries, self._is_trying, self._began_at = self._tries + 1, True, time.monotonic()

    def hold(self, key: Key, connect: Callable[[], C]) -> Lease[C]:
        """Reserve a pooled connection, which stays open until its try or the whole call ends."""
        if key not in self._held:
            self._held[key] = self._pool.take(key, connect, self._distrust_before)
        return self._held[key]

    def connection(self, variant: Hashable, connect: Callable[[], C]) -> C:
        """Return this try's connection. `variant` tells apart several connections to one port."""
        key = self.instance.host, self.port, variant
        held = self._held.pop(key, None)
        self._lease = held or self._pool.take(key, connect, self._distrust_before)
        return self._lease.connection

    def succeed(self) -> None:
        self.attempt.succeed()
        if self._lease:
            self._lease.heard_at = time.monotonic()

    def fail(self, fault: Fault, error: BaseException) -> bool:
        """Count a failure. If a stale connection may be to blame, drop it and return True."""
        heard_at = self._lease.heard_at if self._lease else 0.0
        has_gone_silent = fault is Fault.SILENT and heard_at < self._began_at
        is_stale = heard_at > 0 and (fault is Fault.BROKEN or has_gone_silent)
        if self._lease and is_stale:
            self._pool.discard(self._lease)
        elif self._lease and fault in (Fault.UNABLE, Fault.ERROR):
            self._lease.heard_at = time.monotonic()
        is_excused = fault is Fault.ERROR or (is_stale and fault is Fault.BROKEN)
        self.attempt.fail(error, eject=not is_excused)
        return is_stale

    def retry(self, fault: Fault, error: BaseException, repeatable: Callable[[], bool]) -> bool:
        """Count a failure, and say whether another try is safe and within the budget."""
        is_stale = self.fail(fault, error)
        if self._tries >= self._options.attempts or not (fault is Fault.NOT_SENT or repeatable()):
            return False
        was_closed_idle = is_stale and fault is Fault.BROKEN
        if is_stale:  # whatever has cut that connection may have cut all the idle ones
            self._distrust_before = self._began_at
            if was_closed_idle and self._has_key:
                self._candidates = itertools.chain([self.instance], self._candidates)
            else:
                self._candidates = itertools.chain(self._candidates, [self.instance])
        adds_no_load = fault is Fault.NOT_SENT or was_closed_idle
        return self.peek() is not None and (adds_no_load or self._balancer.may_retry())

    def finish(self, error: BaseException | None = None) -> None:
        """End the call and give back its connections. A try with no outcome counts as cancelled."""
        if self._is_trying:
            self._end_try(error)
        while self._held:
            self._pool.give_back(self._held.popitem()[1])

    def _end_try(self, error: BaseException | None) -> None:
        self._is_trying = False
        if self.attempt.ok is None:
            self.attempt.cancel(error)
        if lease := self._lease:
            self._lease = None
            self._pool.give_back(lease)
        if self._report:
            self._report(self.attempt)
