"""Listeners that raise, block, read, start another watch or close their own."""

import sys
import threading
import time

import pytest

from discovery import ConfigError, State
from discovery._watch import Observer
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


@pytest.mark.parametrize("misbehave", [lambda news: 1 / 0, sys.exit], ids=["raises", "exits"])
def test_a_listener_that_raises_is_logged_and_harms_no_other(
    registry, connect, name, caplog, misbehave
):
    watcher = connect(registry).watch_prefix(name)
    watcher.subscribe(misbehave)
    watcher.subscribe_state(misbehave)
    recorder = Recorder(watcher)
    registry.put(name, b"1")
    recorder.heard([({name: b"1"}, {}, {})])
    eventually(lambda: sum("listener" in record.message for record in caplog.records) >= 3)


def test_a_listener_that_blocks_stalls_only_its_own_watch(registry, connect, name, gate):
    client = connect(registry)
    stalled, other = client.watch_prefix(name), client.watch_prefix(name + "/")
    recorder = Recorder(stalled)
    stalled.subscribe(lambda change: change.added and gate.wait())
    registry.put(f"{name}/a", b"1")
    reaches(stalled, {f"{name}/a": b"1"})
    registry.put(f"{name}/a", b"2")
    becomes(stalled, State.STALE, within=TTL + 0.1)
    assert "listener" in str(stalled.status.last_error)
    eventually(lambda: recorder.states == [State.LIVE, State.STALE])
    reaches(other, {f"{name}/a": b"2"})
    assert client.session.status.state is State.LIVE

    gate.set()
    reaches(stalled, {f"{name}/a": b"2"}, within=TTL)
    assert stalled.status.resyncs == 0


def test_a_state_listener_that_blocks_silences_no_other(memory, connect, gate):
    client = connect(memory, ttl=0.5)
    watcher = client.watch_prefix("k/")
    client.session.subscribe(lambda status: gate.wait())
    watcher.subscribe_state(lambda status: gate.wait())
    recorder = Recorder(watcher)
    memory.stop()
    eventually(lambda: recorder.states[-1] is State.STALE)
    memory.start()
    eventually(lambda: recorder.states[-1] is State.LIVE)


def test_a_listener_may_read_write_subscribe_and_start_another_watch(registry, connect, name):
    client, results = connect(registry), []
    watcher = client.watch_prefix(f"{name}/")

    def listener(change):
        if change.added:
            watcher.wait_ready()
            client.put(f"{name}-other", b"1")
            results.append(watcher.snapshot() is change.snapshot)
            results.append(watcher.status.state)
            results.append(dict(client.watch_prefix(f"{name}-other").snapshot()))
            results.append(threading.current_thread().name.startswith("discovery-watch"))
            watcher.subscribe(lambda first: results.append(dict(first.added)))

    watcher.subscribe(listener)
    Recorder(watcher)
    registry.put(f"{name}/a", b"1")
    eventually(lambda: len(results) == 5)
    assert results == [True, State.LIVE, {f"{name}-other": b"1"}, True, {f"{name}/a": b"1"}]


@pytest.mark.parametrize("what", ["watcher", "client"])
@pytest.mark.parametrize("listens_to", ["changes", "state"])
def test_a_listener_may_close_its_own(registry, connect, name, what, listens_to):
    client, returned = connect(registry), threading.Event()
    watcher = client.watch_prefix(name)
    watcher.wait_ready()

    def close(news):
        if listens_to == "state" or news.added:
            (watcher if what == "watcher" else client).close()
            returned.set()

    (watcher.subscribe if listens_to == "changes" else watcher.subscribe_state)(close)
    registry.put(name, b"1")
    assert returned.wait(TTL)
    assert watcher.status.state is State.CLOSED


def test_close_does_not_wait_for_a_blocked_listener(memory, connect, gate):
    client, entered = connect(memory), threading.Event()
    client.watch_prefix("k/").subscribe(lambda change: (entered.set(), gate.wait()))
    assert entered.wait(TTL)
    closer = threading.Thread(target=client.close)
    closer.start()
    closer.join(1)
    assert not closer.is_alive()


def test_latecomers_can_replay_their_changes_into_the_snapshot(memory, connect):
    watcher, copies = connect(memory).watch_prefix("k/"), []

    def replay_into(copy):
        def listener(change):
            assert not copy.keys() & change.added.keys()
            assert change.updated.keys() <= copy.keys()
            copy.update({**change.added, **change.updated})
            for key, value in change.removed.items():
                assert copy.pop(key) == value
            assert copy == dict(change.snapshot)

        return listener

    failures = []

    def checked(listener):
        def call(change):
            try:
                listener(change)
            except AssertionError as error:
                failures.append(error)

        return call

    for n in range(600):
        memory.transact({f"k/{n % 7}": None if n % 3 == 0 else b"%d" % n})
        if n % 20 == 0:
            copies.append({})
            watcher.subscribe(checked(replay_into(copies[-1])))
    final = {key: row.value for key, row in memory.store.rows.items()}
    eventually(lambda: all(copy == final for copy in copies))
    assert failures == []


def test_a_closed_subscription_hears_no_more(memory, connect):
    watcher, heard = connect(memory).watch_prefix("k/"), []
    with watcher.subscribe(heard.append), watcher.subscribe_state(heard.append):
        recorder = Recorder(watcher)
        eventually(lambda: heard)
    memory.put("k/a", b"1")
    recorder.heard([({"k/a": b"1"}, {}, {})])
    watcher.close()
    eventually(lambda: recorder.states[-1] is State.CLOSED)
    assert not any(getattr(news, "added", None) for news in heard)
    assert not any(getattr(news, "state", None) is State.CLOSED for news in heard)


def test_changes_coalesces_what_happens_while_the_caller_is_busy(memory, connect):
    memory.put("k/a", b"1")
    watcher = connect(memory).watch_prefix("k/")
    changes = watcher.changes()
    assert dict(next(changes).added) == {"k/a": b"1"}
    for key, value in [("k/a", b"2"), ("k/brief", b"1"), ("k/brief", None), ("k/a", b"3")]:
        memory.transact({key: value})
    reaches(watcher, {"k/a": b"3"})
    change = next(changes)
    assert (change.added, change.updated, change.removed) == ({}, {"k/a": b"3"}, {})


def test_what_cannot_be_a_listener_is_refused(memory, connect):
    async def never_awaited(change): ...

    for listener in (None, never_awaited):
        with pytest.raises(ConfigError, match="plain function"):
            connect(memory).watch_prefix("k/").subscribe(listener)


def test_a_slow_listener_that_replays_a_backlog_does_not_read_live(memory, connect):
    watcher, ttl = connect(memory, ttl=2).watch_prefix("k/"), 2
    watcher.subscribe(lambda change: time.sleep(0.4))
    watcher.wait_ready()
    for _ in range(6):
        memory.put("k/a", b"1")
        memory.delete("k/a")
    time.sleep(ttl)
    throughout(2.5, lambda: not (watcher.status.state is State.LIVE and watcher.snapshot()))
    reaches(watcher, {})


def test_a_first_change_is_never_older_than_a_snapshot_that_was_read_before(memory, connect, gate):
    watcher, heard = connect(memory).watch_prefix("k/"), []
    watcher.subscribe(heard.append)
    eventually(lambda: heard)
    between_swap_and_delivery = Observer()
    between_swap_and_delivery.committed = lambda *_: gate.wait(30)
    watcher._watch.get().store.observe(between_swap_and_delivery)
    memory.transact({"k/a": b"1"})
    eventually(watcher.snapshot)
    watcher.subscribe((late := []).append)
    throughout(0.2, lambda: all(change.snapshot for change in late))
    gate.set()
    assert [dict(change.added) for change in eventually(lambda: late)] == [{"k/a": b"1"}]
