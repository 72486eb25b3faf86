"""Faults that give no error: a frozen server, a black hole, a mute stream, a lost event."""

import time

import pytest

from discovery import StaleSnapshot, State
from discovery._threads import backoff
from discovery._watch import freshness
from testbed.cable import Cable
from testbed.etcd import Etcd
from testbed.meddlers import meddler_for
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, repeating, throughout


@pytest.mark.parametrize("fault", ["frozen", "black hole"])
def test_silence_reads_stale_within_ttl_and_live_within_ttl_of_recovery(
    single, keep, connect, fault, monkeypatch
):
    # As after an outage of hours: the very first backoff is the longest there is.
    monkeypatch.setattr(backoff, "FIRST_DELAY", backoff.MAX_DELAY)
    single.add_instance("web", "a")
    cable = keep(Cable(single.kind, server := single.server))
    watcher = connect(cable).watch_service("web")
    recorder, before = Recorder(watcher), watcher.snapshot(max_age=TTL)

    server.freeze() if fault == "frozen" else cable.swallow()
    time.sleep(TTL)
    assert watcher.status.state is State.STALE
    eventually(lambda: recorder.states == [State.LIVE, State.STALE], within=0.5)
    assert watcher.snapshot() is before
    assert watcher.select().id == "a"
    for read in (watcher.snapshot, watcher.select):
        with pytest.raises(StaleSnapshot, match="did not answer in time"):
            read(max_age=TTL)
    throughout(TTL, lambda: watcher.status.state is State.STALE)

    server.thaw() if fault == "frozen" else cable.mend()
    becomes(watcher, State.LIVE, within=TTL)
    single.add_instance("web", "b")
    reaches(watcher, {"a", "b"}, within=TTL)
    assert watcher.status.last_error is None


def test_many_watches_of_a_frozen_server_do_not_queue_for_their_timeouts(single, connect):
    client = connect(single)
    watchers = [client.watch_prefix(f"k{n}/") for n in range(20)]
    for watcher in watchers:
        watcher.wait_ready()
    (server := single.server).freeze()
    eventually(lambda: all(watcher.status.last_error for watcher in watchers), within=TTL)
    becomes(client.session, State.STALE, within=TTL)
    server.thaw()
    eventually(lambda: all(w.status.state is State.LIVE for w in watchers), within=TTL)


@pytest.mark.parametrize("target", ["service", "prefix"])
def test_a_mute_stream_is_repaired_within_ttl(real, keep, connect, name, target):
    proxy = keep(meddler_for(real))
    client = connect(proxy)
    watcher = client.watch_service(name) if target == "service" else client.watch_prefix(name)
    recorder = Recorder(watcher)
    proxy.muted = True
    if target == "service":
        real.add_instance(name, name)
        reaches(watcher, {name}, within=TTL)
        real.remove_instance(name, name)
    else:
        real.put(name, b"1")
        reaches(watcher, {name: b"1"}, within=TTL)
        real.delete(name)
    reaches(watcher, {}, within=TTL)
    assert watcher.status.repairs == 2
    assert recorder.states == [State.LIVE]


def test_a_mute_stream_of_a_large_quiet_prefix_is_repaired_within_ttl(etcd, keep, connect, name):
    values = {f"{name}/{n}": b"" for n in range(freshness.LARGE)}
    etcd.fill(values)
    proxy, confirmations = keep(meddler_for(etcd)), []
    proxy.before_range = lambda request: request.min_mod_revision and confirmations.append(1)
    watcher = connect(proxy).watch_prefix(f"{name}/")
    recorder = Recorder(watcher)
    with repeating(lambda n: etcd.put(f"other-{name}", b"1"), pause=0.05):
        eventually(lambda: confirmations)  # the longest wait for the next one starts here
        proxy.muted = True
        eventually(lambda: watcher.status.age < TTL / 8)
        etcd.put(f"{name}/new", b"1")
        reaches(watcher, values | {f"{name}/new": b"1"}, within=TTL)
    assert (watcher.status.repairs, recorder.states) == (1, [State.LIVE])


def test_watches_share_their_marks_on_etcd(keep, connect):
    proxy, probes = keep(meddler_for(keep(Etcd()))), []
    client = connect(proxy)
    watchers = [client.watch_prefix(f"k{n}/") for n in range(10)]
    for watcher in watchers:
        watcher.wait_ready()
    proxy.before_range = probes.append
    throughout(2 * TTL, lambda: all(watcher.status.state is State.LIVE for watcher in watchers))
    assert len(probes) < 40  # each on its own would make 80 or more


def test_one_dropped_event_is_repaired_within_the_audit_interval(real, keep, connect, name):
    real.put(f"{name}/a", b"old")
    proxy, audit_interval = keep(meddler_for(real)), 3.0
    watcher = connect(proxy, ttl=2, audit_interval=audit_interval).watch_prefix(f"{name}/")
    recorder = Recorder(watcher)
    real.put(f"{name}/b", b"0")
    recorder.heard([({f"{name}/b": b"0"}, {}, {})])
    proxy.drop_next_event()
    real.transact({f"{name}/b": b"1", f"{name}/a": b"new"})  # the stream moves on regardless
    reaches(watcher, {f"{name}/a": b"new", f"{name}/b": b"1"}, within=audit_interval)
    assert watcher.status.repairs == 1


def test_an_event_reply_whose_header_runs_ahead_is_no_cursor(etcd, keep, connect, name):
    proxy = keep(meddler_for(etcd))

    def run_ahead(reply):
        reply.header.revision += 1000

    proxy.meddle = run_ahead
    watcher = connect(proxy).watch_prefix(name)
    watcher.wait_ready()
    for value in (b"1", b"2"):
        revision = etcd.transact({name: value})
        reaches(watcher, {name: value})
        assert watcher.snapshot().revision == revision
    assert watcher.status.resyncs == 0
