"""The side of a watch that faces the application: the replica and those who listen to it."""

import threading
from typing import Generic

from ._announcer import Announcer
from ._callbacks import CallbackPool
from ._errors import DiscoveryError
from ._listeners import Listeners
from ._process import current_pid
from ._replica import Replica
from ._snapshot import Snapshot, V, difference
from ._target import Batch
from ._thread import park_if_inherited
from ._timer import Timer


class Mirror(Generic[V]):
    def __init__(self, subject: str, ttl: float, timer: Timer, pool: CallbackPool) -> None:
        self.replica: Replica[V] = Replica(subject, ttl)
        self.listeners: Listeners[V] = Listeners(pool)
        self.announcer = Announcer(
            subject, self.replica.status, ttl, timer, pool, self.replica.changed
        )
        self._pid = current_pid()
        self._committing = threading.Lock()  # only ever contended by a restore from the cache

    def commit(self, batch: Batch, read_at: float | None = None) -> None:
        """Replace the snapshot, and then tell the listeners. Runs on the watch's thread."""
        with self._committing:
            proven_at = self.replica.proven_at
            change = self.replica.apply(batch, read_at)
            park_if_inherited(self._pid)  # a large batch gives way, and so to a fork
            if batch.complete or self.replica.proven_at < proven_at:
                self.announcer.look()
            if change:
                self.listeners.deliver(change)

    def restore(self, snapshot: Snapshot[V], proven_at: float) -> None:
        """Serve a snapshot from the cache, unless the registry has answered meanwhile."""
        if self.replica.snapshot is None:
            with self._committing:
                if self.replica.snapshot is None and (first := difference(None, snapshot)):
                    self.replica.seed(snapshot, proven_at, from_cache=True)
                    self.announcer.look()
                    self.listeners.deliver(first)

    def inherit(self, parent: "Mirror[V]") -> None:
        """Take over from the parent process, whose locks may be held for ever."""
        proven_at, snapshot = parent.replica.proven_at, parent.replica.snapshot
        if snapshot is not None:
            self.replica.seed(snapshot, proven_at, from_cache=parent.replica.from_cache)
        self.listeners.inherit(parent.listeners, snapshot)
        self.announcer.inherit(parent.announcer)

    def proven(self) -> None:
        self.announcer.look()

    def fail(self, error: DiscoveryError) -> None:
        self.replica.fail(error)

    def close(self) -> None:
        self.replica.close()
        self.listeners.subscribers.clear()
        self.announcer.look()
