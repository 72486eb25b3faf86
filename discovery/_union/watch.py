"""The watch of one service in several registries."""

from collections.abc import Sequence
from typing import NamedTuple

from .._model import Batch, Change, ConfigError, Entry, Instance, Service
from .._watch import Composite, MergedStore, Part, WatchManager
from .merge import Merge, Records

PATIENCE = 1.25  # seconds to wait at first for all registries. Each tries its disk cache after 1.


class UnionPart(NamedTuple):
    watches: WatchManager
    is_fallback: bool


class UnionWatch(Composite):
    """Merges the watches of one service in several registries.

    With a fallback there are three stores: the main registries', the fallbacks' and the
    application's. The last includes the fallbacks' instances only while no main instance serves.
    """

    def __init__(
        self, target: Service, registries: Sequence[UnionPart], parent: "UnionWatch | None"
    ) -> None:
        self._home = registries[0].watches
        self._merge = Merge(are_fallbacks := [each.is_fallback for each in registries])
        self._unpublished: set[str] = set()
        self._revision = 0
        self._is_patient, self._shows_fallback = True, False
        parts = [
            _part(target, each.watches, parent.parts[index] if parent else None)
            for index, each in enumerate(registries)
        ]
        mains = are_fallbacks.count(False)
        groups = [parts[:mains], parts[mains:], parts] if any(are_fallbacks) else [parts]
        stores = [
            MergedStore(target, group, self._home, parent.stores[index] if parent else None)
            for index, group in enumerate(groups)
        ]
        super().__init__(parts, stores)

    def start(self) -> None:
        super().start()
        patience = min(PATIENCE, 0.6 * self._home.settings.ready_timeout)
        self._home.scheduler.after(patience, self._lose_patience_soon, start=False)

    def close(self) -> None:
        self._home.scheduler.cancel(self._lose_patience_soon)
        super().close()

    def merge(self, index: int, change: Change[Instance]) -> None:
        self._unpublished |= self._merge.take(index, change)
        self._publish()

    def _lose_patience_soon(self) -> None:
        self._home.pool.submit(self._lose_patience)  # on the pool, since it may call listeners

    def _lose_patience(self) -> None:
        with self.merging:
            self._is_patient = False
            self._publish()
        self.report()

    def _publish(self) -> None:
        main, fallback = self._merge.entries
        is_known = all(each.is_known for each in self.parts)
        if not is_known and (self._is_patient or not (main or fallback)):
            return  # to say that the service is empty would be a guess
        keys, self._unpublished = self._unpublished, set()
        was_shown, self._shows_fallback = self._shows_fallback, not self._merge.serving
        views: list[tuple[set[str], Records, Records]] = [(keys, main, {})]
        if len(self.stores) > 1:
            turned = keys.union(fallback) if was_shown != self._shows_fallback else keys
            shown = fallback if self._shows_fallback else {}
            views += [(keys, fallback, {}), (turned, main, shown)]
        is_first, self._revision = not self._revision, self._revision + 1
        for store, (changed, first, second) in zip(self.stores, views, strict=True):
            entries = [Entry(key, first.get(key) or second.get(key)) for key in changed]
            entries = [each for each in entries if each.value] if is_first else entries
            store.take(Batch(self._revision, entries, is_first))


def _part(target: Service, watches: WatchManager, parent: Part | None) -> Part:
    name = watches.backend.identity()
    try:
        watches.backend.check(target)
    except ConfigError:
        return Part(name, watches, None)
    watch = watches.create(target, (), parent.watch if parent else None, f"{target} in {name}")
    return Part(name, watches, watch)
