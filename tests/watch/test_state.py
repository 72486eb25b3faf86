"""What each event does to a watch's state, for any order of events."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from discovery import Unavailable
from discovery._watch.state import (
    Aged,
    Changed,
    Connected,
    Failed,
    Proved,
    Recovered,
    Restored,
    WatchState,
    advance,
)
from discovery.backend import Batch, Diverged, Position

times, revisions = st.integers(0, 9).map(float), st.integers(1, 6)
snapshots = st.builds(lambda n: {"key": n}, st.integers(0, 3))
restorations = st.builds(Restored, snapshots, times, st.booleans())
batches = st.builds(Batch, revisions, st.just([]), st.booleans(), context=st.none())
events = (
    st.builds(Changed, batches, st.none() | times, st.booleans(), st.just(math.inf) | times)
    | st.builds(Proved, times, st.integers(-3, 0), revisions)
    | st.builds(Failed, st.sampled_from([Unavailable("down"), Diverged("wrong")]))
    | restorations
    | st.builds(Connected, st.sampled_from([None, "a"]), st.none() | st.booleans())
    | st.builds(Recovered, st.integers(0, 1), st.just(0), st.just(0))
    | st.builds(Aged, times)
)


def play(inherited, steps):
    """Each state of a history, with the event that follows and the state after that."""
    state, history, positions = WatchState(inherited=inherited), [], [None] * 3
    for event, snapshot in steps:
        if isinstance(event, Proved):  # of one of the last three positions, or of none
            event = event._replace(position=positions[event.position])
        result = Position(event.batch.revision, snapshot, 1) if isinstance(event, Changed) else None
        history.append((state, event, state := advance(state, event, result)))
        positions.append(state.position)
    return history


histories = st.builds(
    play, st.none() | restorations, st.lists(st.tuples(events, snapshots), min_size=4, max_size=12)
)


def is_proof(event, before):
    if isinstance(event, Changed):
        return event.proven_at is not None
    is_of_held = isinstance(event, Proved) and (
        event.position is None or event.position is before.position
    )
    return is_of_held and before.position is not None


@settings(max_examples=200)
@given(histories)
def test_no_order_of_events_makes_a_snapshot_seem_fresher_than_it_was_proven(history):
    for before, event, after in history:
        if after.proven_at > before.proven_at and before.snapshot is not None:
            assert is_proof(event, before)
            assert after.proven_at == (event.at if isinstance(event, Proved) else event.proven_at)
        if before.error and not after.error:
            assert is_proof(event, before)
        if before.from_cache and not after.from_cache:
            assert isinstance(event, Changed) and is_proof(event, before)


@settings(max_examples=200)
@given(histories)
def test_only_a_change_replaces_a_snapshot_and_nothing_takes_it_away(history):
    for before, event, after in history:
        if before.snapshot is not None and not isinstance(event, Changed):
            assert after.snapshot is before.snapshot
        if before.position:
            assert after.position
        if after.position:
            assert after.position.snapshot is after.snapshot and not after.inherited
        if isinstance(event, Failed):
            assert after.error is event.error
            assert (after.snapshot is None) == (before.snapshot is None and not before.inherited)
        assert all(new >= old for new, old in zip(after.recoveries, before.recoveries, strict=True))


@given(histories)
def test_a_child_inherits_the_snapshot_with_its_age_and_nothing_else(history):
    parent = history[-1][2]
    child = advance(parent.for_a_child(), Failed(Unavailable("down")))
    assert (child.position, child.recoveries) == (None, Recovered())
    if parent.snapshot is not None:
        assert child.snapshot is parent.snapshot
        assert (child.proven_at, child.from_cache) == (parent.proven_at, parent.from_cache)
