"""The parts that are plain functions of state and time."""

import itertools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import Snapshot, State, _pacing, _prover
from discovery._backoff import Backoff
from discovery._pacing import STRIDE, paced
from discovery._prover import Mark, Verdict
from discovery._replica import Replica
from discovery._snapshot import difference, edit, replace
from discovery.backend import Batch, Entry, Malformed


def test_backoff_doubles_with_jitter_up_to_thirty_seconds():
    backoff = Backoff(reset_after=10)
    delays = [backoff.failed(now=0) for _ in range(60)]
    for attempt, delay in enumerate(delays):
        ceiling = min(0.05 * 2**attempt, 30)
        assert ceiling / 2 <= delay <= ceiling
    assert len(set(delays[-40:])) > 30


@pytest.mark.parametrize(("healthy_for", "resets"), [(9.9, False), (10, True)])
def test_backoff_resets_only_after_sustained_health(healthy_for, resets):
    backoff = Backoff(reset_after=10)
    for _ in range(20):
        backoff.failed(now=0)
    backoff.succeeded(now=100)
    delay = backoff.failed(now=100 + healthy_for)
    assert delay <= 0.05 if resets else delay >= 15


@pytest.mark.parametrize(
    ("revisions", "verdicts"),
    [
        ([10], "REACHED"),
        ([5, 11], "MOVING REACHED"),
        ([5, 6, 7, 8], "MOVING MOVING MOVING MOVING"),
        ([5, 5, 5], "MOVING STILL STUCK"),
        ([5, 5, 6, 6, 6], "MOVING STILL MOVING STILL STUCK"),
    ],
)
def test_a_watch_is_stuck_only_if_it_stands_still_below_the_mark(revisions, verdicts):
    mark = Mark(taken_at=0, revision=10)
    assert [mark.judge(each) for each in revisions] == [Verdict[v] for v in verdicts.split()]


def test_only_proofs_keep_a_replica_live():
    time = [0.0]
    replica = Replica("test", ttl=10, clock=lambda: time[0])
    assert (replica.status().state, replica.status().age) == (State.STARTING, math.inf)
    replica.apply(Batch(1, [], complete=True), read_at=0)
    time[0] = 9.9
    replica.apply(Batch(2, [Entry("a", b"1", 2)]))  # an event may have been long on its way
    assert replica.status().state is State.LIVE
    time[0] = 10
    assert (replica.status().state, replica.status().age) == (State.STALE, 10)
    replica.prove(at=8)
    replica.prove(at=3)
    assert (replica.status().state, replica.status().age) == (State.LIVE, 2)


def test_a_confirmation_of_an_older_position_does_not_move_the_cursor():
    replica = Replica("test", ttl=10)
    replica.apply(Batch(1, [], complete=True))
    confirmed = replica.position
    replica.apply(Batch(2, [Entry("a", b"1", 2)]))
    replica.confirm(confirmed, 9, at=0)
    assert replica.position.revision == 2


def test_a_record_that_turns_malformed_leaves_the_snapshot_but_is_still_counted():
    replica = Replica("test", ttl=10)
    replica.apply(Batch(1, [Entry("a", b"1", 1)], complete=True))
    change = replica.apply(Batch(2, [Entry("a", Malformed("bad"), 2)]))
    assert dict(change.removed) == {"a": b"1"}
    assert (replica.status().skipped, replica.position.size) == (1, 1)
    assert replica.matches(Batch(2, [Entry("a", Malformed("bad"), 2)], complete=True))
    replica.apply(Batch(3, [Entry("a", None, 3)]))
    assert (replica.status().skipped, replica.position.size) == (0, 0)


keys = st.integers(0, 40).map(str)
values = st.sampled_from([b"", b"1", b"2"])


@given(
    st.dictionaries(keys, values), st.lists(st.dictionaries(keys, st.none() | values, max_size=4))
)
def test_snapshots_behave_as_dicts_that_never_change(first, batches):
    history = [(Snapshot(dict(first), 0), first)]
    for revision, edits in enumerate(batches, 1):
        old, model = history[-1]
        after = {key: value for key, value in {**model, **edits}.items() if value is not None}
        change = edit(old, edits, revision)
        assert change == difference(old, Snapshot(dict(after), revision))
        assert change == replace(old, dict(after), revision)
        assert (change is None) == (after == model)
        if change:
            assert change.added.keys() == after.keys() - model.keys()
            assert change.removed == {key: model[key] for key in model.keys() - after.keys()}
            history.append((change.snapshot, after))
    for (one, before), (other, after) in itertools.permutations(history[-4:], 2):
        assert difference(one, other) == difference(Snapshot(before, 0), Snapshot(after, 0))
    for snapshot, model in history:
        assert list(snapshot.items()) == sorted(model.items())
        assert len(snapshot) == len(model)
        assert all((str(n) in snapshot) == (str(n) in model) for n in range(41))


def test_late_events_undo_a_confirmation_that_had_skipped_them():
    replica = Replica("test", ttl=10, clock=lambda: 20)
    replica.apply(Batch(1, [], complete=True), read_at=0)
    replica.confirm(replica.position, 3, at=15)
    assert replica.status().state is State.LIVE
    replica.apply(Batch(2, [Entry("a", b"deleted again at revision 3", 2)]))
    assert (replica.status().state, replica.status().age) == (State.STALE, 20)


@pytest.mark.parametrize("size", [0, STRIDE, STRIDE + 1, 10 * STRIDE])
def test_a_long_loop_gives_way_but_not_without_end(size, monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: 0.1 * len(pauses))
    monkeypatch.setattr(_pacing, "time", clock)
    assert list(paced(range(size))) == list(range(size))
    assert len(pauses) == {STRIDE + 1: 1, 10 * STRIDE: 3}.get(size, 0)


@pytest.mark.parametrize("duration", [0.0, 1.0, 3.3])
@pytest.mark.parametrize("size", [1, _prover.LARGE])
def test_a_slow_confirmation_within_its_deadline_never_reads_stale(size, duration, monkeypatch):
    time, ages = [0.0], []
    monkeypatch.setattr(_prover, "now", lambda: time[0])
    monkeypatch.setattr(_prover, "jitter", lambda seconds: seconds)
    replica = Replica("test", ttl=10, clock=lambda: time[0])
    replica.apply(Batch(1, [Entry(str(n), b"") for n in range(size)], complete=True), read_at=0)

    def confirm(target, position):
        time[0] += duration
        ages.append(replica.status().age)
        return position.revision + 1

    connection = mock.Mock(confirm=confirm, probe=lambda target: replica.position.revision + 1)
    mirror = mock.Mock(replica=replica, listeners=mock.Mock(busy_since=None))
    feed = _prover.Feed("target", mirror, mock.Mock(connection=connection), None, math.inf)
    prover = _prover.Prover(period=2.5, endpoints=1)
    prover._feeds.add(feed)
    while time[0] < 100:
        delay = prover._step()
        time[0] += delay
    assert max(ages) < 10
    if not duration:
        assert len(ages) == (40 if size == 1 else 20)
