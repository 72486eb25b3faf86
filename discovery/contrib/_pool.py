"""A process's connections to a service's instances."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import attrs

from discovery import Instance

C = TypeVar("C")
Key = tuple[str, int, Hashable]  # the instance's host, the port that is called, and a variant


@attrs.define(eq=False)
class Lease(Generic[C]):
    """A pooled connection, with the number of calls that are using it."""

    connection: C
    users: int = 0
    heard_at: float = 0.0
    """When the instance last answered on this connection, or 0 if it never has."""


class Pool(Generic[C]):
    """Opens each connection on first use, and closes it when idle after its instance has left."""

    def __init__(self, close: Callable[[C], object]) -> None:
        self._close = close
        self._lock = threading.RLock()
        self._leases: dict[Key, Lease[C]] = {}
        self._retired: set[Lease[C]] = set()
        self._kept_for: object = None

    def connections(self) -> list[C]:
        with self._lock:
            return [lease.connection for lease in self._leases.values()]

    def take(self, key: Key, connect: Callable[[], C], distrust_before: float = 0.0) -> Lease[C]:
        """Return the connection for `key`, which the caller may use until it calls `give_back`.

        A connection whose last answer came before the time `distrust_before` is replaced by a new
        one. `connect` must not block.
        """
        if (old := self._leases.get(key)) and 0 < old.heard_at < distrust_before:
            self.discard(old)
        with self._lock:
            if (lease := self._leases.get(key)) is None:
                lease = self._leases[key] = Lease(connect())
            lease.users += 1
            return lease

    def discard(self, lease: Lease[C]) -> None:
        self.retire(lambda key: self._leases[key] is lease)

    def give_back(self, lease: Lease[C]) -> None:
        with self._lock:
            lease.users -= 1
            if lease.users or lease not in self._retired:
                return
            self._retired.remove(lease)
        self._close(lease.connection)

    def keep_only(
        self, eligible: Mapping[str, Instance], port_of: Callable[[Instance], int | None]
    ) -> None:
        """Retire connections to all other instances, unless `eligible` is the same object again."""
        if eligible is not self._kept_for:
            self._kept_for = eligible
            wanted = {(each.host, port_of(each)) for each in eligible.values()}
            self.retire(lambda key: key[:2] not in wanted)

    def retire(self, has_left: Callable[[Key], bool]) -> None:
        with self._lock:
            leases = [self._leases.pop(key) for key in list(self._leases) if has_left(key)]
            self._retired.update(lease for lease in leases if lease.users)
            idle = [lease for lease in leases if not lease.users]
        for lease in idle:
            self._close(lease.connection)

    def drain(self) -> list[C]:
        """Forget all connections, those in use too. The caller closes them."""
        with self._lock:
            leases = [*self._leases.values(), *self._retired]
            self._leases, self._retired = {}, set()
        return [lease.connection for lease in leases]


class Pools(dict[str, Pool[C]]):
    """A pool for each service."""

    def __init__(self, close: Callable[[C], object]) -> None:
        self._close = close

    def __missing__(self, service: str) -> Pool[C]:
        return self.setdefault(service, Pool(self._close))

    def drain(self) -> list[C]:
        return [connection for pool in list(self.values()) for connection in pool.drain()]
