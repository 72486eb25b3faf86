"""What a watch knows, the events that it can meet, and what each of them does to it.

Nothing here has a thread, a lock or a clock. The `Store` adds those.
"""

import math
from typing import Any, NamedTuple

from .._model import Batch, DiscoveryError, Diverged, Snapshot
from ..backend import Position


class Changed(NamedTuple):
    """The source has new contents."""

    batch: Batch
    proven_at: float | None = None
    """When the result was known to be current. An event from a stream proves nothing."""
    is_resync: bool = False
    unless_restored_after: float = math.inf
    """A restored snapshot proven after this time is kept. A source that may lag sets this."""


class Proved(NamedTuple):
    """The registry held `position` at the time `at`. Without one, it held the current snapshot."""

    at: float
    position: Position | None = None
    revision: int = 0
    """If `position` is given, the registry's revision at that time, which becomes the cursor."""


class Failed(NamedTuple):
    error: DiscoveryError


class Restored(NamedTuple):
    """An old snapshot, from the disk cache or the parent process, to serve until the first sync."""

    snapshot: Snapshot[Any]
    proven_at: float
    from_cache: bool


class Connected(NamedTuple):
    """Where the changes come from. A field that is None stays as it is."""

    endpoint: str | None = None
    shared: bool | None = None


class Recovered(NamedTuple):
    resumes: int = 0
    resyncs: int = 0
    repairs: int = 0


class Aged(NamedTuple):
    seconds: float


Event = Changed | Proved | Failed | Restored | Connected | Recovered | Aged


class WatchState(NamedTuple):
    snapshot: Snapshot[Any] | None = None
    position: Position | None = None
    """None until the first sync, even if a snapshot has been restored."""
    proven_at: float = -math.inf
    proven_before_skip: float = math.inf
    """What `proven_at` was before a proof moved the cursor up, until the next change."""
    error: DiscoveryError | None = None
    from_cache: bool = False
    inherited: Restored | None = None
    """The parent process's snapshot, held until this watch has one. A failure puts it to use."""
    endpoint: str | None = None
    shared: bool = False
    recoveries: Recovered = Recovered()

    def for_a_child(self) -> "WatchState":
        if self.snapshot is None:
            return WatchState(inherited=self.inherited)
        return WatchState(inherited=Restored(self.snapshot, self.proven_at, self.from_cache))


def advance(state: WatchState, event: Event, result: Position | None = None) -> WatchState:
    """Return the state after an event. For `Changed`, `result` is the position after its batch."""
    match event:
        case Changed():
            assert result is not None
            return _changed(state, event, result)
        case Proved():
            return _proved(state, event)
        case Failed(error):
            served = advance(state, state.inherited) if state.inherited else state
            return served._replace(error=error)
        case Restored(snapshot, proven_at, from_cache):
            if state.snapshot is not None:
                return state
            return state._replace(
                snapshot=snapshot, proven_at=proven_at, from_cache=from_cache, inherited=None
            )
        case Connected(endpoint, shared):
            shared = state.shared if shared is None else shared
            return state._replace(endpoint=endpoint or state.endpoint, shared=shared)
        case Recovered():
            totals = (sum(pair) for pair in zip(state.recoveries, event, strict=True))
            return state._replace(recoveries=Recovered(*totals))
        case Aged(seconds):
            return state._replace(proven_at=state.proven_at - seconds)


def _changed(state: WatchState, event: Changed, result: Position) -> WatchState:
    before, proven_at, error = state.position, state.proven_at, state.error
    if before is None and proven_at > event.unless_restored_after:
        return state
    if before and event.is_resync:
        state = advance(state, Recovered(resyncs=1, repairs=isinstance(error, Diverged)))
    if event.proven_at is not None:
        proven_at, error = event.proven_at, None
    elif before and not event.batch.complete and result.revision <= before.revision:
        # A proof has moved the cursor past events that were late and that cancel out. While they
        # are replayed, the snapshot is not the one that was proven.
        proven_at = min(proven_at, state.proven_before_skip)
    return state._replace(
        snapshot=result.snapshot,  # type: ignore[arg-type]
        position=result,
        proven_at=proven_at,
        proven_before_skip=math.inf,
        error=error,
        from_cache=state.from_cache and event.proven_at is None,
        inherited=None,
    )


def _proved(state: WatchState, event: Proved) -> WatchState:
    position, before_skip = state.position, state.proven_before_skip
    if position is None or (event.position and event.position is not position):
        return state
    if event.position and event.revision != position.revision:
        position = position._replace(revision=event.revision)
        before_skip = min(before_skip, state.proven_at)
    proven_at = max(event.at, state.proven_at)
    return state._replace(
        position=position, proven_at=proven_at, proven_before_skip=before_skip, error=None
    )
