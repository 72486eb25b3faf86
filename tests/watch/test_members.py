"""The registry's own servers, on three-node clusters."""

import json

import grpc
import pytest
from etcd3 import etcdrpc

from discovery import State
from testbed.consul import Consul
from testbed.etcd import Etcd
from testbed.meddlers import EtcdMeddler
from tests.support.commands import DISCOVERY, prints, run, running
from tests.support.waiting import Recorder, becomes, eventually, throughout


def by_name(recorder):
    """What a listener has been told."""
    return {member.name: member for member in recorder.changes[-1].snapshot.values()}


def leaders(recorder):
    return [name for name, member in by_name(recorder).items() if member.is_leader]


def steady(kind, size=3):
    """Consul would remove a dead server by itself, and only count a new one after a while."""
    autopilot = {"cleanup_dead_servers": False, "server_stabilization_time": "100ms"}
    return Etcd(size) if kind == "etcd" else Consul(size, autopilot=autopilot)


@pytest.fixture(params=["etcd", "consul"])
def cluster(request, keep):
    return keep(steady(request.param))


def change_membership(cluster, method, request):
    def accepted():
        try:
            return cluster.call("Cluster", method, request)
        except grpc.RpcError as error:  # until all members have been connected for five seconds
            assert "unhealthy cluster" in error.details()

    return eventually(accepted)


def test_every_backend_lists_its_members(registry, connect):
    watcher = connect(registry).watch_members()
    ((key, member),) = watcher.snapshot().items()
    assert (key, member.is_leader, member.healthy) == (member.id, True, True)
    assert member.name and member.urls and watcher.status.state is State.LIVE


def test_a_join_and_a_removal_are_heard(cluster, connect):
    recorder = Recorder(connect(cluster).watch_members())
    assert leaders(recorder) == [cluster.leader().name]
    assert [member.healthy for member in by_name(recorder).values()] == [True] * 3

    new = cluster.new_server()
    cluster.configure(new)
    if cluster.kind == "etcd":
        new.command.append("--initial-cluster-state=existing")
        request = etcdrpc.MemberAddRequest(peerURLs=[cluster.peer_url(new)])
        change_membership(cluster, "MemberAdd", request)
        eventually(lambda: "" in by_name(recorder))
        assert (by_name(recorder)[""].urls, by_name(recorder)[""].healthy) == ((), False)
    cluster.start()
    joined = eventually(lambda: (m := by_name(recorder).get(new.name)) and m.healthy and m)

    if cluster.kind == "etcd":
        change_membership(
            cluster, "MemberRemove", etcdrpc.MemberRemoveRequest(ID=int(joined.id, 16))
        )
    else:
        cluster.http("PUT", "/v1/agent/leave", server=new)
    eventually(lambda: new.name not in by_name(recorder))
    assert [list(added) for added, _, _ in recorder.steps if added] == [[joined.id]]
    assert [list(removed) for _, _, removed in recorder.steps if removed] == [[joined.id]]


def test_a_death_a_return_and_a_new_address_are_heard(cluster, connect):
    victim = cluster.followers()[0]
    recorder = Recorder(connect(cluster).watch_members())
    before = by_name(recorder)[victim.name]
    victim.kill()
    eventually(lambda: by_name(recorder)[victim.name].healthy is False)

    port = cluster.port()
    if cluster.kind == "etcd":
        victim.port = port
    else:
        victim.peer_ports = (port, victim.peer_ports[1])
    cluster.configure(victim)
    victim.start()
    after = eventually(lambda: (m := by_name(recorder).get(victim.name)) and m.healthy and m)
    eventually(lambda: by_name(recorder)[victim.name].urls[0].endswith(f":{port}"))
    assert after.id == before.id


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_new_leader_is_noticed_within_two_seconds(cluster, connect, fault):
    old = cluster.leader()
    first, second = cluster.followers()
    orders = [(old, first, second), (first, old, second)]
    # At the default ttl, because a short one would hurry things.
    recorders = [Recorder(connect(cluster.url_of(*o), ttl=10).watch_members()) for o in orders]
    getattr(old, fault)()
    new = cluster.leader()
    eventually(lambda: all(leaders(recorder) == [new.name] for recorder in recorders), within=2)
    assert all(recorder.states == [State.LIVE] for recorder in recorders)


def test_a_moved_etcd_leader_is_noticed_while_another_member_is_frozen(keep, connect):
    cluster = keep(Etcd(3))
    old, (heir, frozen) = cluster.leader(), cluster.followers()
    recorder = Recorder(connect(cluster.url_of(frozen, old, heir), ttl=10).watch_members())
    frozen.freeze()
    eventually(lambda: by_name(recorder)[frozen.name].healthy is False, within=3)
    request = etcdrpc.MoveLeaderRequest(targetID=int(by_name(recorder)[heir.name].id, 16))
    cluster.call("Maintenance", "MoveLeader", request, old)
    eventually(lambda: leaders(recorder) == [heir.name], within=2)
    frozen.thaw()
    eventually(lambda: by_name(recorder)[frozen.name].healthy, within=3)


def test_a_consul_leader_that_leaves_hands_over(keep, connect):
    cluster = keep(steady("consul"))
    old = cluster.leader()
    recorder = Recorder(connect(cluster, ttl=10).watch_members())
    cluster.http("PUT", "/v1/agent/leave", server=old)
    old.kill()
    new = cluster.leader()
    eventually(lambda: leaders(recorder) == [new.name], within=2)
    eventually(lambda: old.name not in by_name(recorder))


def test_a_lost_quorum_is_no_leader_and_stale(cluster, connect):
    watcher = connect(cluster).watch_members()
    recorder, (survivor, other) = Recorder(watcher), cluster.followers()
    cluster.leader().kill()
    other.kill()
    eventually(lambda: leaders(recorder) == [])
    becomes(watcher, State.STALE)
    assert "no leader" in str(watcher.status.last_error)
    assert len(by_name(recorder)) == 3
    eventually(lambda: [n for n, m in by_name(recorder).items() if m.healthy] == [survivor.name])

    result = run("members", "--url", cluster.url)  # started in the outage, it still has a list
    assert (result.returncode, result.stdout.count("follower")) == (1, 3)
    assert "no leader" in result.stderr

    cluster.start()
    becomes(watcher, State.LIVE)
    eventually(lambda: leaders(recorder) == [cluster.leader().name])


def test_a_member_that_is_cut_off_is_not_believed_about_the_leader(etcd, keep, connect):
    proxy = keep(EtcdMeddler(etcd))
    watcher = connect(f"{proxy.url},{etcd.server.address}").watch_members()
    recorder = Recorder(watcher)
    proxy.refusals["KV/Range"] = grpc.StatusCode.UNAVAILABLE, "etcdserver: no leader"
    eventually(lambda: watcher.status.endpoint == etcd.server.address)
    throughout(1, lambda: recorder.steps == [])


def test_a_hidden_etcd_leader_is_unknown_not_guessed(etcd, keep, connect):
    proxy = keep(EtcdMeddler(etcd))
    denial = grpc.StatusCode.PERMISSION_DENIED, "etcdserver: permission denied"
    proxy.refusals["Maintenance/Status"] = denial  # as from releases that want root for it
    watcher = connect(proxy).watch_members()
    assert [(m.is_leader, m.healthy) for m in watcher.snapshot().values()] == [(None, True)]
    assert "role unknown" in run("members", "--url", proxy.url).stdout


def test_hidden_consul_health_is_unknown_not_guessed(keep, connect):
    cluster = keep(Consul.secured())
    watcher = connect(
        cluster, token=cluster.token('key_prefix "" { policy = "read" }')
    ).watch_members()
    ((key, member),) = watcher.snapshot().items()
    assert key == f"127.0.0.1:{cluster.server.peer_ports[0]}"
    assert (member.is_leader, member.healthy) == (True, None)


def test_the_members_command_lists_and_follows(cluster, keep):
    listed = [
        json.loads(x) for x in run("members", "--json", "--url", cluster.url).stdout.splitlines()
    ]
    assert [e["value"]["name"] for e in listed if e["value"]["is_leader"]] == [
        cluster.leader().name
    ]
    watch = keep(running([*DISCOVERY, "members", "--watch", "--url", cluster.url]))
    prints(watch, "LIVE")
    cluster.leader().kill()
    new = cluster.leader()
    eventually(lambda: any(f"~ {new.name} " in x and " leader" in x for x in watch.lines))
