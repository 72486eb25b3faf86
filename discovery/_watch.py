"""The working parts of one watcher in one process."""

from typing import Generic

from ._announcer import Announcer
from ._clock import now
from ._listeners import Listeners
from ._loop import WatchLoop
from ._replica import Replica
from ._runtime import Runtime
from ._snapshot import V
from .backend import Target


class Watch(Generic[V]):
    def __init__(self, target: Target, runtime: Runtime, inherited: "Watch[V] | None") -> None:
        settings = runtime.settings
        self._runtime = runtime
        self.started_at: float | None = None
        self.replica: Replica[V] = Replica(target, settings.ttl)
        self.listeners: Listeners[V] = Listeners(runtime.pool)
        self.announcer = Announcer(
            str(target), self.replica.status, settings.ttl, runtime.timer, runtime.pool
        )
        self.loop = WatchLoop(
            self.replica,
            self.listeners,
            self.announcer.look,
            settings,
            runtime.endpoints,
            runtime.prover,
        )

    def start(self) -> None:
        self._runtime.adopt(self.loop)
        self.started_at = self.started_at or now()

    def stop(self) -> None:
        self.replica.close()
        self.listeners.subscribers.clear()
        self.loop.stop()
        self._runtime.release(self.loop)
        self.announcer.look()
