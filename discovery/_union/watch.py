"""The watch of one service in several registries."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._model import Batch, Change, ConfigError, Entry, Instance, Members, Service, Target
from .._threads import now
from .._watch import Changed, Observer, Store, Watch, WatchManager, observe
from .merge import Merge, Records
from .store import MergedStore, Part

PATIENCE = 1.25  # for a registry at the start. After a second it has tried its disk cache.
_TOKEN = object()  # a forked child's listeners replace the inherited ones by it


class Registry(NamedTuple):
    watches: WatchManager
    is_fallback: bool


class UnionWatch:
    """It has no thread: each part's changes are merged, and passed on, on that part's thread.

    With a fallback, a balancer reads the two `tiers`. The application's `store` has the fallback's
    instances only while none of the others serves.
    """

    def __init__(
        self, target: Service, registries: Sequence[Registry], parent: "UnionWatch | None"
    ) -> None:
        self.started_at: float | None = None
        self._registries = registries
        self._home = home = registries[0].watches
        self._merge = Merge(are_fallbacks := [each.is_fallback for each in registries])
        self._merging = threading.RLock()
        self._unpublished: set[str] = set()
        self._revision = 0
        self._is_patient, self._shows_fallback = True, False
        self._parts: list[Part] = [
            self._new_part(target, each.watches, parent._parts[index].watch if parent else None)
            for index, each in enumerate(registries)
        ]

        self._ttl = min(ttls := [each.watches.settings.ttl for each in registries])
        groups = [self._parts]
        if any(are_fallbacks):
            mains = are_fallbacks.index(True)
            groups = [self._parts[:mains], self._parts[mains:], self._parts]
        self._stores: list[MergedStore] = [
            MergedStore(target, parts, home, max(ttls), parent._stores[index] if parent else None)
            for index, parts in enumerate(groups)
        ]
        for index, part in enumerate(self._parts):
            if part.watch:
                part.watch.store.listeners.add(_TOKEN, functools.partial(self._take, index))
        self.store: Store[Any] = self._stores[-1]
        self.tiers: Sequence[Store[Any]] = self._stores[:2]
        self.sources: Sequence[Store[Any]] = [each.watch.store for each in groups[0] if each.watch]

    @property
    def is_hopeless(self) -> bool:
        return all(each.watch.is_hopeless for each in self._parts if each.watch)

    def start(self) -> None:
        """It stays unstarted while one of its parts can get no thread."""
        for store in self._stores:
            if (inherited := store.state.inherited) and now() - inherited.proven_at < self._ttl:
                store.apply(inherited)  # an older one comes back through the parts, if need be
        for registry, part in zip(self._registries, self._parts, strict=True):
            if part.watch and part.watch.started_at is None:
                part.watch.store.notifier.add(_TOKEN, lambda status: self.store.notifier.check())
                registry.watches.start(part.watch)
        if all(each.watch.started_at is not None for each in self._parts if each.watch):
            self.started_at = self.started_at or now()
            patience = min(PATIENCE, 0.6 * self._home.settings.ready_timeout)
            self._home.scheduler.after(patience, self._lose_patience_soon)

    def close(self) -> None:
        self._home.scheduler.cancel(self._lose_patience_soon)
        for store in self._stores:
            store.close()
        for registry, part in zip(self._registries, self._parts, strict=True):
            if part.watch:
                registry.watches.stop(part.watch)

    def join(self, deadline: float) -> None:
        for part in self._parts:
            if part.watch:
                part.watch.join(deadline)

    def _new_part(self, target: Service, watches: WatchManager, parent: Watch[Any] | None) -> Part:
        name = watches.backend.identity()
        try:
            watches.backend.check(target)
        except ConfigError:
            return Part(name, None, self._report)
        watch = watches.create(target, (), parent, f"{target} in {name}")
        watch.store.observe(part := Part(name, watch, self._report))
        return part

    def _report(self) -> None:
        for store in self._stores:
            store.report()

    def _lose_patience_soon(self) -> None:
        self._home.pool.submit(self._lose_patience)  # there, since it may call listeners

    def _lose_patience(self) -> None:
        with self._merging:
            self._is_patient = False
            self._publish()
        self._report()

    def _take(self, index: int, change: Change[Instance]) -> None:
        with self._merging:
            self._unpublished |= self._merge.take(index, change)
            self._parts[index].merged = change.snapshot
            self._publish()
        self._report()

    def _publish(self) -> None:
        main, fallback = self._merge.entries
        is_known = all(each.is_known for each in self._parts)
        if not is_known and (self._is_patient or not (main or fallback)):
            return  # to say that the service is empty would be a guess
        keys, self._unpublished = self._unpublished, set()
        was_shown, self._shows_fallback = self._shows_fallback, not self._merge.serving
        views: list[tuple[set[str], Records, Records]] = [(keys, main, {})]
        if len(self._stores) > 1:
            turned = keys.union(fallback) if was_shown != self._shows_fallback else keys
            views += [
                (keys, fallback, {}),
                (turned, main, fallback if self._shows_fallback else {}),
            ]
        is_first, self._revision = not self._revision, self._revision + 1
        proven_at = min(each.proven_at for each in self._parts) if is_first else None
        for store, (changed, first, second) in zip(self._stores, views, strict=True):
            entries = [Entry(key, first.get(key) or second.get(key)) for key in changed]
            entries = [each for each in entries if each.value] if is_first else entries
            store.apply(Changed(Batch(self._revision, entries, is_first), proven_at))


class UnionManager:
    """What a `WatchManager` is to the watches of one registry."""

    def __init__(self, registries: Sequence[Registry]) -> None:
        self.settings = registries[0].watches.settings
        self._registries = registries

    def create(
        self, target: Target | Members, observers: Iterable[Observer], parent: UnionWatch | None
    ) -> UnionWatch:
        assert isinstance(target, Service)
        watch = UnionWatch(target, self._registries, parent)
        observe(watch, observers)
        return watch

    def start(self, watch: UnionWatch) -> None:
        if not watch.store.closed:
            watch.start()

    def stop(self, watch: UnionWatch) -> None:
        watch.close()
