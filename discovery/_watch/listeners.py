"""Delivering changes to a watch's listeners."""

import threading
from collections.abc import Callable
from typing import Generic

import attrs

from .._model import Change, DiscoveryError, Snapshot, V, difference
from .._threads import CallbackPool, call_listener, now


@attrs.define(eq=False)
class _Subscriber(Generic[V]):
    listener: Callable[[Change[V]], object]
    seen: Snapshot[V] | None = None


class ChangeListeners(Generic[V]):
    """Calls listeners one at a time, in order, holding no lock that the public API takes."""

    def __init__(self, pool: CallbackPool) -> None:
        self.subscribers: dict[object, _Subscriber[V]] = {}
        self.busy_since: float | None = None
        """When the delivery that is under way began."""
        self.is_delivery_due = False
        """Whether readers have a newer snapshot, which a new listener should wait for."""
        self._pool = pool
        self._delivering = threading.Lock()
        self._catching_up = threading.Lock()
        self._latest: Snapshot[V] | None = None

    def add(self, token: object, listener: Callable[[Change[V]], object]) -> None:
        self.subscribers[token] = _Subscriber(listener)
        self.catch_up()

    def catch_up(self) -> None:
        """Give the latest snapshot to the listeners that have not seen it.

        The watch's thread may be blocked on a quiet stream, so the pool makes these calls.
        """
        if self._latest is not None and self.subscribers:
            self._pool.submit(self._catch_up)

    def inherit(self, parent: "ChangeListeners[V]") -> None:
        """After a fork, each listener goes on from what it had seen in the parent."""
        self.subscribers = {t: attrs.evolve(each) for t, each in list(parent.subscribers.items())}

    def begin_with(self, snapshot: Snapshot[V]) -> None:
        """Set the first snapshot, and have the pool deliver it instead of the calling thread."""
        self._latest = snapshot
        self.catch_up()

    def idle(self, snapshot: object) -> bool:
        """Whether every listener has finished with this snapshot."""
        seen = all(each.seen is snapshot for each in list(self.subscribers.values()))
        return seen and self.busy_since is None

    def blockage(self, now: float, patience: float) -> DiscoveryError | None:
        """The error to report if one delivery has taken longer than `patience`."""
        if (since := self.busy_since) is None or now - since <= patience:
            return None
        return DiscoveryError("a listener is blocking the watch: use changes() for slow work")

    def remove(self, token: object) -> None:
        self.subscribers.pop(token, None)

    def clear(self) -> None:
        self.subscribers.clear()

    def deliver(self, change: Change[V]) -> None:
        with self._delivering:
            previous, self._latest = self._latest, change.snapshot
            self.is_delivery_due = False
            self._call_all(change.snapshot, previous, change)

    def _catch_up(self) -> None:
        # At most one pool thread waits to deliver, however long a listener blocks.
        if self._catching_up.acquire(blocking=False):
            with self._delivering:
                self._catching_up.release()
                assert self._latest is not None
                if not self.is_delivery_due:
                    self._call_all(self._latest, None, None)

    def _call_all(
        self, snapshot: Snapshot[V], previous: Snapshot[V] | None, change: Change[V] | None
    ) -> None:
        self.busy_since = now()
        for token, subscriber in list(self.subscribers.items()):
            seen, subscriber.seen = subscriber.seen, snapshot
            if seen is not snapshot and token in self.subscribers:
                in_step = seen is not None and seen is previous
                if news := change if in_step else difference(seen, snapshot):
                    call_listener(subscriber.listener, news)
        self.busy_since = None
