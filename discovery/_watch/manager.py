"""A client's watches in one process."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from .._connection import Failover, Heartbeat
from .._model import Members, Target, Unavailable
from .._threads import CallbackPool, Scheduler
from ..backend import Backend
from .cache import Cache
from .cachefile import CacheFile
from .freshness import FreshnessChecker
from .loop import WatchLoop
from .members import MembersLoop
from .relay import Relay
from .store import Observer, Store
from .watch import Watch


class WatchManager:
    """Makes, starts and stops watches, and has the freshness checker that they share."""

    def __init__(
        self,
        backend: Backend,
        failover: Failover,
        new_failover: Callable[[], Failover],
        heartbeat: Heartbeat,
        scheduler: Scheduler,
        pool: CallbackPool,
        relay: Relay | None,
    ) -> None:
        self.settings = backend.settings
        self.checker = FreshnessChecker(self.settings.period, failover, scheduler)
        self._backend = backend
        self._failover = failover
        self._new_failover = new_failover
        self._heartbeat = heartbeat
        self._scheduler = scheduler
        self._pool = pool
        self._relay = relay
        self._lock = threading.RLock()
        self._running: set[Watch[Any]] = set()
        self._closed = False

    def create(
        self, target: Target | Members, observers: Iterable[Observer], parent: Watch[Any] | None
    ) -> Watch[Any]:
        """This starts nothing. In a forked child, `parent` is the watch that was inherited."""
        store: Store[Any] = Store(target, self.settings, self._scheduler, self._pool)
        for observer in observers:
            store.observe(observer)
        if parent:
            store.inherit(parent.store)
        relayed = self._relay.watch(target, store) if self._relay else None
        if isinstance(target, Members):
            members = MembersLoop(store, self.settings, self._new_failover(), relayed)
            return Watch(target, store, members, None)
        cache = None
        if folder := self.settings.cache_dir:
            file = CacheFile(folder, self._backend.identity(), target)
            cache = Cache(file, store, self.settings, self._scheduler, self._pool)
            store.observe(cache)
        loop = WatchLoop(target, store, self._backend, self._failover, self.checker, relayed)
        return Watch(target, store, loop, cache)

    def start(self, watch: Watch[Any]) -> None:
        """If no thread at all can be had, the watch says so, and stays unstarted."""
        try:
            if not (self._closed or watch.store.closed):
                self._heartbeat.start()
        except Unavailable as shortage:
            watch.store.fail(shortage)
            return
        with self._lock:
            if wanted := not (self._closed or watch.store.closed):
                self._running.add(watch)
        if wanted:
            if self._relay and (error := self._relay.start()):
                watch.store.fail(error)
            watch.start(self._scheduler, self.settings)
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

    def relay_returned(self) -> None:
        for watch in self.running():
            watch.loop.relay_returned()

    def close(self) -> list[Watch[Any]]:
        """Stop all watches without waiting for their threads, and return them."""
        with self._lock:
            self._closed = True
        watches = self.running()
        for watch in watches:
            self.stop(watch)
        return watches
