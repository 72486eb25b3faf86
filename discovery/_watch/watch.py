"""One watcher's working parts in one process."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol

from .._config import Settings
from .._model import AccessDenied, Members, Refused, Target, V
from .._threads import Scheduler, now
from .cache import Cache
from .loop import WatchLoop
from .state import Failed
from .store import Observer, Store

JOIN_TIMEOUT = 0.2  # how long a close waits for interrupted threads to end


class Watching(Protocol):
    """What a `Watcher` needs of a `Watch` or a `Composite`."""

    store: Store[Any]
    tiers: Sequence[Store[Any]]
    """For a balancer: the store of the instances to use, and that of a fallback if there is one."""
    sources: Sequence[Store[Any]]
    """The stores of the registries that the first tier is made from."""
    started_at: float | None

    @property
    def is_hopeless(self) -> bool: ...
    def close(self) -> None: ...
    def join(self, deadline: float) -> None: ...


def observe(watch: Watching, observers: Iterable[Observer]) -> None:
    for observer in observers:
        for index, source in enumerate(watch.sources):
            source.observe(observer.for_source(index, source.settings))
        watch.tiers[0].observe(observer)


class Manager(Protocol):
    """Makes, starts and stops one kind of watch."""

    settings: Settings

    def create(self, target: Any, observers: Iterable[Observer], parent: Any) -> Watching: ...
    def start(self, watch: Any) -> None: ...
    def stop(self, watch: Any) -> None: ...


class Watch(Generic[V]):
    """A store, the loop that keeps it current, and its copy on disk."""

    def __init__(
        self,
        target: Target | Members,
        store: Store[V],
        loop: WatchLoop,
        cache: Cache | None,
    ) -> None:
        self.target = target
        self.store = store
        self.tiers: Sequence[Store[V]] = [store]
        self.sources: Sequence[Store[V]] = [store]
        self.loop = loop
        self.started_at: float | None = None
        self._cache = cache

    @property
    def is_hopeless(self) -> bool:
        """Whether waiting for a snapshot is useless: the watch was refused, and no cache helps."""
        may_restore = self._cache is not None and not self._cache.was_tried
        return isinstance(self.store.state.error, AccessDenied | Refused) and not may_restore

    def start(self, scheduler: Scheduler, settings: Settings) -> None:
        """Start the watch's thread, and arrange to serve an old snapshot if the first sync is late.

        A snapshot from the parent process that is younger than `ttl` is served at once.
        """
        self.store.serve_inherited(settings.ttl)
        if shortage := scheduler.launch(self.loop.thread):
            self.store.apply(Failed(shortage))
        self.started_at = self.started_at or now()
        self.store.notifier.check()
        late = min(1.0, settings.ready_timeout / 2)
        if inherited := self.store.state.inherited:  # it was too old to be served at once
            scheduler.after(late, functools.partial(self.store.apply, inherited))
        elif self._cache:
            scheduler.after(late, self._cache.restore_soon)

    def close(self) -> None:
        if self._cache and not self.store.closed:
            self._cache.close()
        self.store.close()
        self.loop.stop()

    def join(self, deadline: float) -> None:
        self.loop.thread.join(deadline)
