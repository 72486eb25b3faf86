"""A store that merges the contents and the statuses of several watches."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from .._model import Batch, DiscoveryError, Snapshot, State, Status, Unavailable, Watched, within
from .manager import WatchManager
from .state import Changed, Failed, Proved
from .store import Observer, Store
from .watch import Watch

# The status of a part that has no watch, because its registry cannot hold a service of that name.
_NOTHING = Status(
    state=State.LIVE,
    age=0.0,
    last_error=None,
    endpoint=None,
    revision=0,
    entries=0,
    skipped=0,
    resumes=0,
    resyncs=0,
    repairs=0,
)


class Part(Observer):
    """One of the watches that are merged, and how much of its data has been merged so far."""

    def __init__(self, name: str, manager: WatchManager, watch: Watch[Any] | None) -> None:
        self.name = name
        self.manager = manager
        self.watch = watch
        self.latest: Snapshot[Any] | None = None
        """The watch's newest snapshot that has been merged, or is being merged now."""
        self.merged: Snapshot[Any] | None = None
        self.on_news: Callable[[], object] = bool
        self._proven_at = -math.inf if watch else math.inf
        self._named: tuple[DiscoveryError | None, DiscoveryError | None] = None, None
        if watch:
            watch.store.observe(self)

    @property
    def is_known(self) -> bool:
        return self.watch is None or self.latest is not None

    @property
    def proven_at(self) -> float:
        """When the merged data was last proven. A proof counts once its snapshot is merged."""
        if self.watch and (state := self.watch.store.state).snapshot is self.merged:
            self._proven_at = state.proven_at
        return self._proven_at

    def status(self) -> Status:
        return self.watch.store.status() if self.watch else _NOTHING

    def named(self, error: DiscoveryError | None) -> DiscoveryError | None:
        """Return the error with this part's name added.

        The same error gives the same object each time, so that a store does not take it for a new
        one.
        """
        if (known := self._named)[0] is not error:
            known = self._named = error, error and within(self.name, error)
        return known[1]

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        self.on_news()

    def refreshed(self) -> None:
        self.on_news()


class MergedStore(Store[Any]):
    """The store of a composite watch. It logs nothing, since each of its parts logs for itself."""

    def __init__(
        self, target: Watched, parts: Sequence[Part], home: WatchManager, parent: Store[Any] | None
    ) -> None:
        self.parts = parts
        self.reporting = threading.RLock()
        ttl = max(each.manager.settings.ttl for each in parts)
        settings = attrs.evolve(home.settings, ttl=ttl, max_entries=sys.maxsize)
        super().__init__(target, settings, home.scheduler, home.pool, parent, subject=None)

    def take(self, batch: Batch) -> None:
        """Apply the result of merging each part's `latest`."""
        for part in self.parts:
            part.merged = part.latest
        proven_at = min(each.proven_at for each in self.parts) if batch.complete else None
        self.apply(Changed(batch, proven_at))

    def status(self) -> Status:
        own, sources = super().status(), tuple(each.status() for each in self.parts)
        is_live = all(each.state is State.LIVE for each in sources)
        state = State.STALE if own.state is State.LIVE and not is_live else own.state
        return attrs.evolve(
            own,
            state=state,
            age=max(own.age, *(each.age for each in sources)),
            last_error=self._error(sources) or own.last_error,
            endpoint=", ".join(each.endpoint for each in sources if each.endpoint) or None,
            skipped=sum(each.skipped for each in sources),
            resumes=sum(each.resumes for each in sources),
            resyncs=sum(each.resyncs for each in sources),
            repairs=sum(each.repairs for each in sources),
            shared=any(each.shared for each in sources),
            sources=sources,
        )

    def report(self) -> None:
        """Update this store with the parts' latest proofs and errors."""
        with self.reporting:
            errors = (each.named(each.watch.store.state.error) for each in self.parts if each.watch)
            failure = next((Failed(each) for each in errors if each), None)
            self.apply(Proved(min(each.proven_at for each in self.parts)), failure)

    def _error(self, sources: Sequence[Status]) -> DiscoveryError | None:
        """Return the error of the stalest part that has an error."""
        for part, status in sorted(zip(self.parts, sources, strict=True), key=lambda p: -p[1].age):
            if status.last_error:
                return part.named(status.last_error)
            if status.state is State.STARTING:
                return Unavailable(f"{part.name} has not answered yet")
        return None
