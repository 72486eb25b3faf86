"""A watch that is made of other watches."""

import abc
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._config import Settings
from .._model import Change
from .._threads import now
from .merged import MergedStore, Part
from .store import Observer, Store
from .watch import observe

_TOKEN = object()  # the key of our listeners, so a forked child's replace the inherited ones


class Composite(abc.ABC):
    """A watch that merges several other watches, its `parts`.

    It has no thread. Each part's changes are merged, and passed on, on that part's thread.
    """

    def __init__(self, parts: Sequence[Part], stores: Sequence[MergedStore]) -> None:
        """`stores[-1]` is what the application reads, and `stores[:2]` are `Watching.tiers`."""
        self.parts, self.stores = parts, stores
        self.store: Store[Any] = stores[-1]
        self.tiers: Sequence[Store[Any]] = stores[:2]
        self.sources: Sequence[Store[Any]] = [p.watch.store for p in stores[0].parts if p.watch]
        self.started_at: float | None = None
        self.merging = threading.RLock()
        for index, part in enumerate(parts):
            part.on_news = self.report
            if part.watch:
                part.watch.store.listeners.add(_TOKEN, functools.partial(self._take, index))

    @abc.abstractmethod
    def merge(self, index: int, change: Change[Any]) -> None:
        """Apply the change of `parts[index]` to the stores. The caller holds `merging`."""

    @property
    def is_hopeless(self) -> bool:
        return all(each.watch.is_hopeless for each in self.parts if each.watch)

    def start(self) -> None:
        """Start the parts. `started_at` stays None while any of them cannot get a thread."""
        ttl = min(each.manager.settings.ttl for each in self.parts)
        for store in self.stores:
            store.serve_inherited(ttl)  # an older snapshot comes through the parts, if needed
        for part in self.parts:
            if part.watch and part.watch.started_at is None:
                part.watch.store.notifier.add(_TOKEN, lambda status: self.store.notifier.check())
                part.manager.start(part.watch)
        if all(each.watch.started_at is not None for each in self.parts if each.watch):
            self.started_at = self.started_at or now()

    def close(self) -> None:
        for store in self.stores:
            store.close()
        for part in self.parts:
            if part.watch:
                part.manager.stop(part.watch)

    def join(self, deadline: float) -> None:
        for part in self.parts:
            if part.watch:
                part.watch.join(deadline)

    def report(self) -> None:
        for store in self.stores:
            store.report()

    def _take(self, index: int, change: Change[Any]) -> None:
        with self.merging:
            self.parts[index].latest = change.snapshot
            self.merge(index, change)
        self.report()


class CompositeManager:
    """Makes, starts and stops composite watches, as `WatchManager` does plain ones."""

    def __init__(self, settings: Settings, make: Callable[[Any], Composite]) -> None:
        """`make` builds a composite. It gets the parent process's composite, or None."""
        self.settings = settings
        self._make = make

    def create(self, target: object, observers: Iterable[Observer], parent: Any) -> Composite:
        observe(watch := self._make(parent), observers)
        return watch

    def start(self, watch: Composite) -> None:
        if not watch.store.closed:
            watch.start()

    def stop(self, watch: Composite) -> None:
        watch.close()
