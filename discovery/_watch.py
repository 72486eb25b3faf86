"""The working parts of one watcher in one process."""

from typing import cast

from ._cache import Cache
from ._cachefile import CacheFile
from ._clock import now
from ._errors import DiscoveryError
from ._loop import WatchLoop
from ._member import Member
from ._mirror import Mirror
from ._poll import PollLoop
from ._runtime import Loop, Runtime
from ._snapshot import V
from ._target import Batch, Members, Target


class Watch(Mirror[V]):
    """A mirror, the thread that keeps it current, and its copy on disk."""

    def __init__(
        self, target: Target | Members, runtime: Runtime, inherited: "Watch[V] | None"
    ) -> None:
        settings = runtime.settings
        super().__init__(str(target), settings.ttl, runtime.timer, runtime.pool)
        self.started_at: float | None = None
        self.loop: Loop
        self._runtime = runtime
        self._cache: Cache | None = None
        if isinstance(target, Members):
            self.loop = PollLoop(cast(Mirror[Member], self), runtime.backend)
        else:
            self.loop = WatchLoop(target, self, settings, runtime.endpoints, runtime.prover)
            if settings.cache_dir:
                file = CacheFile(settings.cache_dir, runtime.backend.identity(), target)
                self._cache = Cache(file, self, settings, runtime.timer, runtime.pool)
        if inherited:
            self.inherit(inherited)

    def start(self) -> None:
        self._runtime.adopt(self.loop)
        self.started_at = self.started_at or now()
        self.listeners.catch_up()
        self.announcer.look()
        if self._cache:
            self._cache.started()

    def commit(self, batch: Batch, read_at: float | None = None) -> None:
        super().commit(batch, read_at)
        if self._cache:
            self._cache.refreshed()

    def proven(self) -> None:
        super().proven()
        if self._cache:
            self._cache.refreshed()

    def fail(self, error: DiscoveryError) -> None:
        super().fail(error)
        if self._cache:
            self._cache.restore_soon()

    def close(self) -> None:
        if self._cache and not self.replica.closed:
            self._cache.save_soon()
        super().close()
        self.loop.stop()
        self._runtime.release(self.loop)
