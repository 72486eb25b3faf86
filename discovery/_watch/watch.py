"""One watcher's working parts in one process."""

from typing import Generic

from .._model import Members, Target, V
from .._threads import now
from .cache import Cache
from .loop import WatchLoop
from .members import MembersLoop
from .store import Store

JOIN_TIMEOUT = 0.2  # how long a close waits for interrupted threads to end


class Watch(Generic[V]):
    """A store, the loop that keeps it current, and its copy on disk."""

    def __init__(
        self,
        target: Target | Members,
        store: Store[V],
        loop: WatchLoop | MembersLoop,
        cache: Cache | None,
    ) -> None:
        self.target = target
        self.store = store
        self.loop = loop
        self.started_at: float | None = None
        self._cache = cache

    def start(self) -> None:
        self.loop.thread.start()
        self.started_at = self.started_at or now()
        self.store.listeners.catch_up()
        self.store.notifier.check()
        if self._cache:
            self._cache.started()

    def close(self) -> None:
        if self._cache and not self.store.closed:
            self._cache.save_soon()
        self.store.close()
        self.loop.stop()
