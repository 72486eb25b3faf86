"""Three members, of which the one in use fails."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from etcd3 import etcdrpc

from discovery import State
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, repeating, throughout


def test_a_member_without_a_quorum_reads_stale(trio, connect):
    trio.put("k/a", b"1")
    leader, followers = trio.leader(), trio.followers()
    watchers = [connect(trio.url_of(server)).watch_prefix("k/") for server in trio.servers]
    for watcher in watchers:
        watcher.wait_ready()
    for server in followers:
        server.freeze()
    time.sleep(TTL)
    throughout(1, lambda: all(watcher.status.state is State.STALE for watcher in watchers))
    assert dict(watchers[trio.servers.index(leader)].snapshot()) == {"k/a": b"1"}
    for server in followers:
        server.thaw()
    trio.wait_ready()
    for watcher in watchers:
        becomes(watcher, State.LIVE)


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_follower_that_fails_is_left_without_ever_reading_stale(trio, connect, fault):
    first, second = trio.followers()
    client = connect(trio.url_of(first, second, trio.leader()), ttl=4)
    watcher = client.watch_prefix("k/")
    recorder = Recorder(watcher)
    assert watcher.status.endpoint == first.address
    getattr(first, fault)()
    client.put("k/a", b"1")
    reaches(watcher, {"k/a": b"1"}, within=4)
    throughout(4, lambda: client.session.status.state is State.LIVE)
    assert watcher.status.endpoint == second.address
    assert recorder.states == [State.LIVE]


def test_a_frozen_leader_is_left(trio, connect):
    leader = trio.leader()
    watcher = connect(trio.url_of(leader, *trio.followers())).watch_prefix("k/")
    watcher.wait_ready()
    leader.freeze()
    trio.leader()
    trio.wait_ready()
    trio.put("k/a", b"1")
    reaches(watcher, {"k/a": b"1"}, within=2 * TTL)
    assert watcher.status.endpoint != leader.address


def test_a_lagging_member_never_shows_an_older_state(trio, connect):
    leader, (laggard, other) = trio.leader(), trio.followers()
    trio.put("k/n", b"0")
    watcher = connect(trio.url_of(leader, laggard)).watch_prefix("k/")
    recorder = Recorder(watcher)
    laggard.kill()
    for n in range(1, 21):
        trio.put("k/n", b"%d" % n)
    reaches(watcher, {"k/n": b"20"})

    leader.kill()
    other.kill()
    laggard.start()  # all that is left knows nothing after 0
    becomes(watcher, State.STALE)
    throughout(TTL, lambda: watcher.status.state is State.STALE)
    other.start()
    trio.wait_ready()
    trio.put("k/n", b"21")
    reaches(watcher, {"k/n": b"21"})
    assert watcher.status.endpoint == laggard.address
    seen = [int(change.snapshot["k/n"]) for change in recorder.changes]
    assert seen == sorted(set(seen))
    assert watcher.status.resyncs == 0


def outrun_etcd(cluster, away):
    """A leader keeps 5,000 entries for slow followers."""
    with cluster.channel() as channel, ThreadPoolExecutor(16) as pool:
        put, request = etcdrpc.KVStub(channel).Put, etcdrpc.PutRequest(key=b"filler")
        list(pool.map(lambda _: put(request, timeout=10), range(5600)))


def outrun_consul(cluster, away):
    """A frozen follower's socket can hold a whole pipeline of appends, which would catch it up."""
    leader = cluster.leader()
    with repeating(lambda n: cluster.put("filler", b"%d" % n), pause=0.005) as writes:
        eventually(lambda: len(writes) > 200)
        snapshots = leader.log.read_text().count("snapshot complete")
        eventually(lambda: leader.log.read_text().count("snapshot complete") >= snapshots + 4)


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_watchers_of_a_member_that_rejoins_by_snapshot_end_up_right(kind, keep, connect):
    if kind == "etcd":
        cluster = keep(Etcd(3, ["--snapshot-count=200", "--pre-vote=true"]))
        outrun, evidence = outrun_etcd, ("applying snapshot", "applied snapshot")
    else:
        tiny = {"raft_trailing_logs": 5, "raft_snapshot_threshold": 10}
        cluster = keep(Consul(3, raft_snapshot_interval="200ms", **tiny))
        outrun, evidence = outrun_consul, ("Installed remote snapshot",)
    cluster.transact({"k/changed": b"0", "k/deleted": b"0"})
    away = cluster.followers()[0]
    # The patient one keeps its stream through it all, as a hand-written loop would.
    watchers = [connect(cluster.url_of(away), ttl=ttl).watch_prefix("k/") for ttl in (TTL, 20)]
    for watcher in watchers:
        watcher.wait_ready()

    away.freeze()
    outrun(cluster, away)
    cluster.transact({"k/changed": b"1", "k/deleted": None, "k/added": b"1"})
    outrun(cluster, away)
    away.thaw()

    eventually(lambda: any(phrase in away.log.read_text() for phrase in evidence))
    for watcher in watchers:
        reaches(watcher, {"k/changed": b"1", "k/added": b"1"})
    cluster.wait_ready()
    cluster.put("k/added", b"2")
    for watcher in watchers:
        reaches(watcher, {"k/changed": b"1", "k/added": b"2"})
