"""On Consul a target can change while its index stands still, so a proof covers its contents."""

import contextlib
import json

import pytest

from discovery import State
from discovery._watch import proof
from discovery.backend import Position, Service
from testbed.consul import Consul
from testbed.meddlers import ConsulMeddler
from tests.support.waiting import TTL, Recorder, eventually, reaches, repeating, throughout


def check(status, id="c", service="a"):
    return {"CheckID": id, "Name": id, "Status": status, "ServiceID": service}


def full_reads(proxy):
    """The consistent ones, which are all but the blocking queries."""
    reads = (line for line in proxy.requests if "/health/service/" in line or "recurse" in line)
    return sum("index=" not in line and "filter" not in line for line in reads)


def settled(watcher):
    """Wait until the watch has had a proof after its first read."""
    watcher.wait_ready()
    store = watcher._watch.get().store
    read_at = store.state.proven_at
    eventually(lambda: store.state.proven_at > read_at)
    return watcher


@pytest.mark.parametrize("others", [{"b"}, set()], ids=["one of two", "the last"])
def test_an_instance_that_takes_another_name_is_gone_within_ttl(consul, connect, name, others):
    for id in {"a", *others}:
        consul.add_instance(name, id, node=name)
    watcher = settled(connect(consul).watch_service(name))
    consul.add_instance(f"{name}-renamed", "a", node=name)
    reaches(watcher, others, within=TTL)


def test_a_failing_check_that_goes_to_another_service_frees_its_instance(consul, connect, name):
    consul.add_instance(f"{name}-other", "b", node=name)
    consul.add_instance(name, "a", node=name, checks=[check("critical")])
    watcher = settled(connect(consul).watch_service(name))
    moved = {"Node": name, "Address": "127.0.0.1", "Check": check("critical", service="b")}
    consul.http("PUT", "/v1/catalog/register", moved)
    reaches(watcher, {"a"}, within=TTL)


@pytest.mark.parametrize("above", ["{}/", "{}/ap"], ids=["a folder", "the start of its name"])
def test_a_recursive_delete_above_a_prefix_is_seen_within_ttl(consul, connect, name, above):
    consul.transact({f"{name}/app/a": b"1", f"{name}/app/b": b"1"})
    consul.delete(f"{name}/app/b")
    watcher = settled(connect(consul).watch_prefix(f"{name}/app/"))
    consul.delete_tree(above.format(name))
    reaches(watcher, {}, within=TTL)


def test_a_reply_with_a_new_index_and_old_contents_is_noticed_within_ttl(
    consul, keep, connect, name, monkeypatch
):
    # The end of a young watch's short wait would bring the right contents before any proof.
    monkeypatch.setattr("discovery_backends.consul.stream.MIN_WAIT", 25)
    consul.add_instance(name, "a", node=name)
    proxy = keep(ConsulMeddler(consul.server))
    watcher = settled(connect(proxy).watch_service(name))
    proxy.drop_next_event(lasting=False)
    consul.add_instance(name, "b", node=name)
    reaches(watcher, {"a", "b"}, within=TTL)
    assert watcher.status.repairs == 1


def test_a_stream_that_flows_but_stays_wrong_does_not_hide_the_truth(consul, keep, connect, name):
    consul.put(f"{name}/hidden", b"1")
    proxy = keep(ConsulMeddler(consul.server))
    watcher = connect(proxy).watch_prefix(f"{name}/")
    recorder = Recorder(watcher)

    def hide(url, status, headers, body):
        shown = [pair for pair in json.loads(body) if "hidden" not in pair["Key"]]
        return status, headers, json.dumps(shown).encode()

    proxy.meddle = lambda url, *reply: "index=" in url and hide(url, *reply)
    with repeating(lambda n: consul.put(f"{name}/busy", b"%d" % n), pause=0.05):
        eventually(lambda: any(f"{name}/hidden" in added for added, _, _ in recorder.steps), TTL)
        eventually(lambda: watcher.status.repairs)
        throughout(TTL / 2, lambda: f"{name}/hidden" in watcher.snapshot())


def test_a_target_that_never_stands_still_stays_live(consul, connect, name):
    watcher = connect(consul).watch_prefix(f"{name}/")
    watcher.wait_ready()
    with repeating(lambda n: consul.transact({f"{name}/{n}": b"", f"{name}/{n - 1}": None})):
        throughout(1.5 * TTL, lambda: watcher.status.state is State.LIVE)
    assert watcher.status.resyncs == 0


def test_proofs_cost_one_request_while_all_is_quiet_and_no_read_for_others_checks_or_keys(
    consul, keep, connect, name
):
    consul.add_instance(f"{name}-other", "a", node=f"{name}-other")
    for n in range(4):
        consul.add_instance(f"{name}-{n}", str(n), node=name)
        consul.put(f"{name}/{n}/key", b"")
    proxy = keep(ConsulMeddler(consul.server))
    client = connect(proxy, ttl=2)
    watchers = [client.watch_service(f"{name}-{n}") for n in range(4)]
    watchers += [client.watch_prefix(f"{name}/{n}/") for n in range(4)]
    recorders = [Recorder(watcher) for watcher in watchers]
    eventually(lambda: full_reads(proxy) >= 2 * len(watchers))

    def all_live():
        return all(recorder.states == [State.LIVE] for recorder in recorders)

    proxy.requests.clear()
    throughout(2, all_live)
    assert sum("consistent" in line for line in proxy.requests) < 4 * len(watchers)

    def write_elsewhere(n):
        body = {"Node": f"{name}-other", "Address": "127.0.0.1"}
        consul.http("PUT", "/v1/catalog/register", body | {"Check": check("passing", f"c{n}")})
        consul.put(f"{name}/other", b"%d" % n)

    proxy.requests.clear()
    with repeating(write_elsewhere, pause=0.1):
        throughout(2, all_live)
    assert full_reads(proxy) == 0


def test_in_a_busy_catalog_a_large_service_is_read_half_as_often(
    consul, keep, connect, name, monkeypatch
):
    monkeypatch.setattr(proof, "LARGE", 3)
    proxies = {size: keep(ConsulMeddler(consul.server)) for size in (1, 3)}
    for size, proxy in proxies.items():
        for n in range(size):
            consul.add_instance(f"{name}-{size}", f"{size}-{n}", node=name)
        connect(proxy, ttl=2).watch_service(f"{name}-{size}").wait_ready()
    with repeating(lambda n: consul.add_instance(name, "busy", n + 1, node=name), pause=0.05):
        eventually(lambda: full_reads(proxies[1]) >= 10)
    assert 3 <= full_reads(proxies[3]) <= 8


def test_a_probe_moves_with_every_kind_of_change(consul, connect, name):
    node = {"Node": name, "Address": "127.0.0.1"}
    changes = [
        lambda: consul.add_instance(name, "a", node=name, checks=[check("passing")]),
        lambda: consul.add_instance(name, "b", node=name, Tags=["discovery-probe"]),
        lambda: consul.add_instance(name, "a", node=name, checks=[check("critical")]),
        lambda: consul.add_instance(name, "a", node=name, checks=[check("warning", "n", "")]),
        lambda: consul.http("PUT", "/v1/catalog/register", node | {"Address": "127.0.0.2"}),
        lambda: consul.http("PUT", "/v1/catalog/deregister", node | {"CheckID": "n"}),
        lambda: consul.http("PUT", "/v1/catalog/deregister", node | {"ServiceID": "a"}),
        lambda: consul.http("PUT", "/v1/catalog/deregister", node),
    ]
    backend = connect(consul).backend
    with contextlib.closing(backend.connect(backend.endpoints[0])) as connection:
        indexes = []
        for change in changes:
            change()
            indexes.append(connection.probe(Service(name)))
            assert indexes[-1] == connection.read(Service(name)).revision
    assert indexes == sorted(set(indexes))


def test_empty_services_share_one_look_at_the_nodes_and_streams_take_none(keep, connect):
    consul = keep(Consul.secured())
    token = consul.token('service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }')
    proxy = keep(ConsulMeddler(consul.server))
    targets = [Service(f"empty-{n}") for n in range(8)]
    with connect(proxy, token=token)._runtime.get().failover.use() as link:
        held = [(target, Position(1, {}, 0)) for target in targets]
        assert None not in link.connection.confirm_many(held)
        with contextlib.closing(link.connection.follow(targets[0], 1)) as stream:
            assert next(iter(stream)).entries == []
    assert sum("/catalog/nodes" in line for line in proxy.requests) == 1
