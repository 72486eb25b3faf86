"""A client's watches in one process."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from .._connection import Heartbeat
from .._model import Members, Target, Unavailable
from .._threads import Backoff, CallbackPool, Scheduler
from ..backend import Backend
from .cache import Cache
from .cachefile import CacheFile
from .freshness import FreshnessChecker
from .loop import Source, WatchLoop
from .state import Failed
from .store import Observer, Store
from .watch import Watch, observe


class WatchManager:
    """Makes, starts and stops watches."""

    def __init__(
        self,
        backend: Backend,
        new_source: Callable[[Target | Members, Store[Any]], Source],
        checker: FreshnessChecker,
        heartbeat: Heartbeat,
        scheduler: Scheduler,
        pool: CallbackPool,
    ) -> None:
        self.settings = backend.settings
        self.checker = checker
        self.backend = backend
        self._new_source = new_source
        self._heartbeat = heartbeat
        self.scheduler = scheduler
        self.pool = pool
        self._lock = threading.RLock()
        self._running: set[Watch[Any]] = set()
        self._closed = False

    def create(
        self,
        target: Target | Members,
        observers: Iterable[Observer],
        parent: Watch[Any] | None,
        subject: str = "",
    ) -> Watch[Any]:
        """Build a watch without starting it. In a forked child, `parent` is the inherited watch."""
        settings, inherited = self.settings, parent.store if parent else None
        store: Store[Any] = Store(target, settings, self.scheduler, self.pool, inherited, subject)
        cache = None
        if settings.cache_dir and isinstance(target, Target):
            file = CacheFile(settings.cache_dir, self.backend.identity(), target)
            store.observe(cache := Cache(file, store, settings, self.scheduler, self.pool))
        backoff = Backoff(reset_after=settings.ttl, longest=self.backend.max_backoff)
        loop = WatchLoop(f"watch {target}", self._new_source(target, store), store, backoff)
        observe(watch := Watch(target, store, loop, cache), observers)
        return watch

    def start(self, watch: Watch[Any]) -> None:
        """Start the watch. If no thread at all can start, it reports that and stays unstarted."""
        try:
            if not (self._closed or watch.store.closed):
                self._heartbeat.start()
        except Unavailable as shortage:
            watch.store.apply(Failed(shortage))
            return
        with self._lock:
            if wanted := not (self._closed or watch.store.closed):
                self._running.add(watch)
        if wanted:
            watch.start(self.scheduler, self.settings)
        else:
            watch.close()

    def stop(self, watch: Watch[Any]) -> None:
        watch.close()
        self.checker.forget_ended()
        with self._lock:
            self._running.discard(watch)

    def running(self) -> list[Watch[Any]]:
        with self._lock:
            return list(self._running)

    def registry_answered(self) -> None:
        for watch in self.running():
            watch.loop.registry_answered()

    def interrupt(self) -> None:
        """Make each watch's source decide again where its events should come from."""
        for watch in self.running():
            watch.loop.source.interrupt()
            watch.loop.retry()

    def close(self) -> list[Watch[Any]]:
        """Stop all watches without waiting for their threads, and return them."""
        with self._lock:
            self._closed = True
        watches = self.running()
        for watch in watches:
            self.stop(watch)
        return watches
