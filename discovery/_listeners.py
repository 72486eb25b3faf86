"""Delivering changes to a watch's listeners."""

import threading
from collections.abc import Callable
from typing import Generic

import attrs

from ._callbacks import CallbackPool, call_listener
from ._clock import now
from ._snapshot import Change, Snapshot, V, difference


@attrs.define(eq=False)
class _Subscriber(Generic[V]):
    listener: Callable[[Change[V]], object]
    seen: Snapshot[V] | None = None


class Listeners(Generic[V]):
    """Calls listeners one at a time, in order, holding no lock that the public API takes."""

    def __init__(self, pool: CallbackPool) -> None:
        self.subscribers: dict[object, _Subscriber[V]] = {}
        self.busy_since: float | None = None
        self._pool = pool
        self._turn = threading.Lock()
        self._greeter = threading.Lock()
        self._latest: Snapshot[V] | None = None

    def add(self, token: object, listener: Callable[[Change[V]], object]) -> None:
        self.subscribers[token] = _Subscriber(listener)
        self.catch_up()

    def catch_up(self) -> None:
        # The watch thread may be blocked on a quiet stream, so a latecomer's first call, which
        # has everything, is made from the pool.
        if self._latest is not None and self.subscribers:
            self._pool.submit(self._greet)

    def inherit(self, parent: "Listeners[V]", snapshot: Snapshot[V] | None) -> None:
        """After a fork, each listener goes on from what it had seen in the parent."""
        self.subscribers = {t: attrs.evolve(each) for t, each in list(parent.subscribers.items())}
        self._latest = snapshot

    def idle(self, snapshot: object) -> bool:
        """Whether every listener has finished with this snapshot."""
        seen = all(each.seen is snapshot for each in list(self.subscribers.values()))
        return seen and self.busy_since is None

    def remove(self, token: object) -> None:
        self.subscribers.pop(token, None)

    def deliver(self, change: Change[V]) -> None:
        with self._turn:
            previous, self._latest = self._latest, change.snapshot
            self._call_all(change.snapshot, previous, change)

    def _greet(self) -> None:
        # At most one thread waits for the turn, however long a listener blocks.
        if self._greeter.acquire(blocking=False):
            with self._turn:
                self._greeter.release()
                assert self._latest is not None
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
