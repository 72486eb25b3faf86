"""A process's connections to a service's instances."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import attrs

from discovery import Instance

C = TypeVar("C")
Key = tuple[str, int, Hashable]  # the instance's address, the port that is called, and a variant


@attrs.define(eq=False)
class Lease(Generic[C]):
    connection: C
    users: int = 0


class Pool(Generic[C]):
    """A connection is made on first use. Once its instance has left, its last user closes it."""

    def __init__(self, close: Callable[[C], object]) -> None:
        self._close = close
        self._lock = threading.RLock()
        self._leases: dict[Key, Lease[C]] = {}
        self._retired: set[Lease[C]] = set()
        self._kept_for: object = None

    def connections(self) -> list[C]:
        with self._lock:
            return [lease.connection for lease in self._leases.values()]

    def take(
        self, instance: Instance, port: int, variant: Hashable, connect: Callable[[], C]
    ) -> Lease[C]:
        """`variant` tells apart the connections to one port. `connect` must not block."""
        key = instance.address, port, variant
        with self._lock:
            lease = self._leases.get(key)
            if lease is None:
                lease = self._leases[key] = Lease(connect())
            lease.users += 1
            return lease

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
        """This costs nothing while `eligible` is the same object."""
        if eligible is not self._kept_for:
            self._kept_for = eligible
            wanted = {(each.address, port_of(each)) for each in eligible.values()}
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
