"""The side of a watch that faces the application: the replica and those who listen to it."""

from typing import Generic

from ._announcer import Announcer
from ._callbacks import CallbackPool
from ._listeners import Listeners
from ._replica import Replica
from ._snapshot import V
from ._target import Batch
from ._timer import Timer


class Mirror(Generic[V]):
    def __init__(self, subject: str, ttl: float, timer: Timer, pool: CallbackPool) -> None:
        self.replica: Replica[V] = Replica(subject, ttl)
        self.listeners: Listeners[V] = Listeners(pool)
        self.announcer = Announcer(subject, self.replica.status, ttl, timer, pool)

    def commit(self, batch: Batch, read_at: float | None = None) -> None:
        """Replace the snapshot, and then tell the listeners. Runs on the watch's thread."""
        change = self.replica.apply(batch, read_at)
        if batch.complete:
            self.announcer.look()
        if change:
            self.listeners.deliver(change)

    def prove(self, at: float) -> None:
        self.replica.prove(at)
        self.announcer.look()

    def close(self) -> None:
        self.replica.close()
        self.listeners.subscribers.clear()
        self.announcer.look()
