"""The store and the proofs, as plain functions of state and time."""

import math
from unittest import mock

import pytest

from discovery import State
from discovery._config import Settings
from discovery._watch import Changed, Proved, Store, freshness
from discovery._watch.follower import Follower
from discovery._watch.proof import LARGE, Mark, Proof, Verdict
from discovery.backend import Batch, Entry, Malformed, Service

pytestmark = pytest.mark.usefixtures("clock")


def new_store():
    return Store(Service("test"), Settings(url=None, options={}), mock.Mock(), mock.Mock())


@pytest.mark.parametrize(
    ("revisions", "verdicts"),
    [
        ([5, 6, 7, 8], "MOVING MOVING MOVING MOVING"),
        ([5, 5, 5], "MOVING STILL STUCK"),
        ([5, 5, 6, 6, 6], "MOVING STILL MOVING STILL STUCK"),
    ],
)
def test_a_watch_is_stuck_only_if_it_stands_still_below_the_mark(revisions, verdicts):
    mark = Mark(taken_at=0, revision=10)
    assert [mark.judge(each) for each in revisions] == [Verdict[v] for v in verdicts.split()]


def test_only_proofs_keep_a_store_live(clock):
    store = new_store()
    assert (store.status().state, store.status().age) == (State.STARTING, math.inf)
    store.apply(Changed(Batch(1, [], complete=True), proven_at=0))
    clock.now = 9.9
    store.apply(Changed(Batch(2, [Entry("a", b"1", 2)])))  # an event may have been long on its way
    assert store.status().state is State.LIVE
    clock.now = 10
    assert (store.status().state, store.status().age) == (State.STALE, 10)
    store.apply(Proved(at=8))
    store.apply(Proved(at=3))
    assert (store.status().state, store.status().age) == (State.LIVE, 2)


def test_a_confirmation_of_an_older_position_does_not_move_the_cursor():
    store = new_store()
    store.apply(Changed(Batch(1, [], complete=True)))
    confirmed = store.state.position
    store.apply(Changed(Batch(2, [Entry("a", b"1", 2)])))
    store.apply(Proved(0, confirmed, 9))
    assert store.state.position.revision == 2


def test_a_record_that_turns_malformed_leaves_the_snapshot_but_is_still_counted():
    store = new_store()
    store.apply(Changed(Batch(1, [Entry("a", b"1", 1)], complete=True)))
    store.listeners.add("token", (changes := []).append)
    store.listeners._catch_up()
    store.apply(Changed(Batch(2, [Entry("a", Malformed("bad"), 2)])))
    assert dict(changes[-1].removed) == {"a": b"1"}
    assert (store.status().skipped, store.state.position.size) == (1, 1)
    assert store.index.matches(Batch(2, [Entry("a", Malformed("bad"), 2)], complete=True), {})
    store.apply(Changed(Batch(3, [Entry("a", None, 3)])))
    assert (store.status().skipped, store.state.position.size) == (0, 0)


def test_late_events_undo_a_confirmation_that_had_skipped_them(clock):
    store, clock.now = new_store(), 20
    store.apply(Changed(Batch(1, [], complete=True), proven_at=0))
    store.apply(Proved(15, store.state.position, 3))
    assert store.status().state is State.LIVE
    store.apply(Changed(Batch(2, [Entry("a", b"deleted again at revision 3", 2)])))
    assert (store.status().state, store.status().age) == (State.STALE, 20)


@pytest.mark.parametrize("duration", [0.0, 1.0, 3.3])
@pytest.mark.parametrize("size", [1, LARGE])
def test_a_slow_confirmation_within_its_deadline_never_reads_stale(
    size, duration, clock, monkeypatch
):
    ages = []
    monkeypatch.setattr(freshness, "jitter", lambda seconds: seconds)
    store = new_store()
    store.apply(
        Changed(Batch(1, [Entry(str(n), b"") for n in range(size)], complete=True), proven_at=0)
    )

    def confirm(held):
        clock.now += duration
        ages.append(store.status().age)
        return [position.revision + 1 for _, position in held]

    connection = mock.Mock(
        confirm_many=confirm, probe=lambda target: store.state.position.revision + 1
    )
    connection.proves_by_contents = False
    follower = Follower("target", store, mock.Mock(connection=connection))
    follower.follow(mock.Mock(is_receiving=lambda: False), interrupt_at=math.inf)
    failover = mock.Mock(has_better_than=lambda link: False)
    checker = freshness.FreshnessChecker(2.5, failover, scheduler=mock.Mock())
    checker.check(follower)
    while clock.now < 100:
        delay = checker._step()
        clock.now += delay
    assert max(ages) < 10
    if not duration:
        assert len(ages) == (40 if size == 1 else 20)


def test_a_failed_confirmation_is_not_forgotten_when_the_mark_returns_to_an_earlier_value():
    store = new_store()
    store.apply(Changed(Batch(1, [], complete=True), proven_at=0))
    link = mock.Mock(connection=mock.Mock(proves_by_contents=True))
    proof = Proof(Follower("target", store, link), period=1, due_at=0)
    for at, mark, confirmed in [(1, 188, 1), (2, 189, None)]:
        proof.marked(Mark(at, mark), cursor=1, pace=1, now=at)
        proof.confirmed(store.state.position, confirmed, asked=at, now=at)
    proof.marked(Mark(3, 188), cursor=1, pace=1, now=3)
    assert store.state.proven_at == 1
