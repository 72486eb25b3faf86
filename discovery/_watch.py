"""The working parts of one watcher in one process."""

from typing import cast

from ._clock import now
from ._loop import WatchLoop
from ._member import Member
from ._mirror import Mirror
from ._poll import PollLoop
from ._runtime import Loop, Runtime
from ._snapshot import V
from ._target import Members, Target


class Watch(Mirror[V]):
    """A mirror, and the thread that keeps it current."""

    def __init__(
        self, target: Target | Members, runtime: Runtime, inherited: "Watch[V] | None"
    ) -> None:
        settings = runtime.settings
        super().__init__(str(target), settings.ttl, runtime.timer, runtime.pool)
        self._runtime = runtime
        self.started_at: float | None = None
        self.loop: Loop
        if isinstance(target, Members):
            self.loop = PollLoop(cast(Mirror[Member], self), runtime.backend)
        else:
            self.loop = WatchLoop(target, self, settings, runtime.endpoints, runtime.prover)

    def start(self) -> None:
        self._runtime.adopt(self.loop)
        self.started_at = self.started_at or now()

    def close(self) -> None:
        super().close()
        self.loop.stop()
        self._runtime.release(self.loop)
