"""Which of several endpoints a client uses: never another registry's, and the first if it can."""

import json
import time

import pytest

from discovery import Instance, State
from discovery._connection import failback
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from testbed.meddlers import ConsulMeddler, meddler_for
from tests.support.commands import run
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


def has_met(client, count):
    identity = client._runtime.get().identity
    return lambda: len(identity.ours | identity._foreign) == count


@pytest.mark.parametrize(("kind", "query"), [("etcd", ""), ("consul", ""), ("consul", "?dc=dc1")])
def test_another_registry_is_never_served_even_if_most_endpoints_are_its(
    kind, query, shared, keep, connect, name
):
    theirs = keep(Etcd() if kind == "etcd" else Consul())  # both datacenters are called dc1
    theirs.add_instance(name, "theirs")
    shared[kind].add_instance(name, "ours")
    first, third = keep(Cable(kind, shared[kind].server)), keep(Cable(kind, theirs.server))
    url = f"{first.url},{theirs.server.address},{third.address}{query}"
    client = connect(url)
    watcher = client.watch_service(name)
    recorder = Recorder(watcher)
    first.cut()
    client.register(Instance("web", "127.0.0.1", 80))
    becomes(watcher, State.STALE, within=TTL + 0.1)
    eventually(lambda: "is not used, because it belongs to" in str(watcher.status.last_error))
    assert theirs.version("web") == []
    client.registrations["web", "127.0.0.1:80"].close()
    first.mend()
    reaches(watcher, {"ours"}, within=TTL)
    assert recorder.steps == []
    doctor = run("doctor", "--url", url)
    assert doctor.returncode == 1 and doctor.stdout.count("failed   registry") == 2


def test_a_cluster_that_was_rebuilt_with_a_new_id_is_followed_without_its_first_member(
    keep, connect
):
    cluster = keep(Etcd(3))
    cluster.put("k/a", b"old")
    first = keep(Cable("etcd", cluster.servers[0]))
    client = connect(f"{first.url},{cluster.servers[1].address},{cluster.servers[2].address}")
    reaches(watcher := client.watch_prefix("k/"), {"k/a": b"old"})
    eventually(has_met(client, 3))
    before = client._runtime.get().identity.registry
    first.cut()
    for server in cluster.servers:
        server.command.append("--initial-cluster-token=rebuilt")
    cluster.wipe()
    cluster.put("k/b", b"new")
    reaches(watcher, {"k/b": b"new"}, within=TTL)
    assert client._runtime.get().identity.registry != before


def test_a_consul_cluster_is_followed_through_new_servers_and_a_rebuild(keep, connect):
    cluster = keep(Consul())
    first, second = (keep(ConsulMeddler(cluster.server)) for _ in range(2))
    peers = [["old:8300", "kept:8300"]]
    for proxy in (first, second):
        proxy.meddle = lambda url, *reply: (
            "/peers" in url and (200, {}, json.dumps(peers[0]).encode())
        )
    client = connect(f"{first.url},{second.address}")
    client.put("k/a", b"1")  # this starts no thread, so the second endpoint has not been asked
    for servers in (["kept:8300", "new:8300"], ["rebuilt:8300"]):
        peers[0] = servers
        with (failover := client._runtime.get().failover).use() as link:
            failover.move_on(link)
        with failover.use() as link:
            link.connection.put("k/a", b"2")
        assert {name.split()[-1] for name in client._runtime.get().identity.registry} == {*servers}


def test_a_client_returns_to_its_first_endpoint_without_a_gap(trio, keep, connect, name):
    near, far = trio.followers()
    cable = keep(Cable(trio.kind, near))
    client = connect(f"{cable.url},{far.address}")
    registration = client.register(Instance(name, "127.0.0.1", 80))
    registration.wait_ready()
    watchers = [client.watch_service(name), client.watch_prefix(name), client.watch_members()]
    recorders = [Recorder(watcher) for watcher in watchers[:2]]
    outside = Recorder(connect(trio.url_of(far)).watch_service(name))

    def all_use(address):
        links = [client._runtime.get().registrations.reconciler.failover._current]
        used = {str(link and link.endpoint) for link in links}
        return used | {watcher.status.endpoint for watcher in watchers} == {address}

    cable.cut()
    eventually(lambda: all_use(far.address))
    cable.mend()
    throughout(TTL * 0.45, lambda: all_use(far.address))  # one answer is not enough
    eventually(lambda: all_use(cable.address), within=3 * TTL)
    trio.put(name, b"1")
    recorders[1].heard([({name: b"1"}, {}, {})])
    if trio.kind == "consul":
        nodes = f"/v1/catalog/service/{name}"
        eventually(lambda: [each["Node"] for each in trio.query(nodes)] == [near.name])
    assert recorders[0].steps == outside.steps == []
    assert [each.states for each in recorders] == [[State.LIVE]] * 2


def test_returns_that_do_not_last_become_rarer(etcd, keep, connect, name, monkeypatch):
    pauses = []
    monkeypatch.setattr(failback, "jitter", lambda seconds, spread: pauses.append(seconds) or 0.05)
    proxy = keep(meddler_for(etcd))
    proxy.muted = True  # it answers every ping, but its streams are dead
    watcher = connect(f"{proxy.url},{etcd.server.address}", ttl=1).watch_prefix(name)
    watcher.wait_ready()
    eventually(lambda: etcd.put(name, b"%d" % time.time_ns()) or time.sleep(0.1) or 4 in pauses)
    assert list(dict.fromkeys(pauses)) == [1, 2, 4]


def test_a_client_also_returns_after_a_write_has_moved_it(etcd, keep, connect, name):
    cable = keep(Cable("etcd", etcd.server))
    cable.cut()
    client = connect(f"{cable.url},{etcd.server.address}", ttl=1)
    client.put(name, b"")
    cable.mend()
    watcher = client.watch_prefix(name)
    eventually(lambda: watcher.status.endpoint == cable.address, within=5)
