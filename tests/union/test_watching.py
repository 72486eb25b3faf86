"""A service that several registries list."""

import gc
import logging
import pickle
import threading
import time
import weakref

import pytest

from discovery import AccessDenied, Client, Closed, NotReady, StaleSnapshot, State, Unavailable
from discovery.toolkit import AppClient
from testbed.cable import Cable
from tests.support.commands import python
from tests.support.slices import pod, put
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


def test_an_address_counts_once_and_either_registry_drains_it(a, b, union):
    watcher = union.watch_service("api")
    watcher.wait_ready()
    a.add("api", "h:1", id="in-a")
    b.add("api", "h:1", id="in-b", weight=9)
    b.add("api", "h:2")
    assert set(watcher.snapshot()) == {"in-a", "h:2"}
    b.add("api", "h:1", id="in-b", draining=True)
    assert watcher.snapshot()["in-a"].draining
    assert {watcher.select().address for _ in range(4)} == {"h:2"}
    b.add("api", "h:1", id="in-b")
    assert not watcher.snapshot()["in-a"].draining


def test_equal_ids_at_different_addresses_are_both_kept(a, b, union):
    recorder = Recorder(watcher := union.watch_service("api"))
    first = a.add("api", "h:1", id="web")
    second = b.add("api", "h:2", id="web")
    assert {watcher.select() for _ in range(4)} == {first, second}
    a.remove(first)
    assert recorder.steps[1:] == [({"web@h:2": second}, {}, {}), ({}, {}, {"web": first})]


def test_an_instance_that_moves_between_registries_is_no_change(a, b, union):
    instance = a.add("api", "h:1")
    recorder = Recorder(union.watch_service("api"))
    for old, new in [(a, b), (b, a)]:
        new.add("api", "h:1")
        old.remove(instance)
    assert recorder.steps == [] and dict(recorder.changes[0].added) == {"h:1": instance}


def test_while_one_is_down_its_instances_stay_and_the_other_is_followed(a, b, union, caplog):
    a.add("api", "h:1")
    b.add("api", "h:2")
    recorder = Recorder(watcher := union.watch_service("api"))
    with b.outage():
        a.add("api", "h:3")
        status, name = watcher.status, union.backends[1].identity()
        assert set(watcher.snapshot()) == {"h:1", "h:2", "h:3"}
        assert [each.state for each in status.sources] == [State.LIVE, State.STALE]
        assert status.state is State.STALE and status.age >= status.sources[1].age >= TTL
        assert isinstance(status.last_error, Unavailable) and name in str(status.last_error)
        assert pickle.loads(pickle.dumps(status)).sources[0] == status.sources[0]
        with pytest.raises(StaleSnapshot, match=name):
            watcher.snapshot(max_age=TTL)
        eventually(lambda: len(recorder.states) == 2)
    eventually(lambda: recorder.states == [State.LIVE, State.STALE, State.LIVE])
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("service 'api'" in each and "is stale" in each for each in warnings) == 1


def test_one_registrys_status_is_its_own_only_source(a):
    status = a.client().watch_service("api").status
    assert status.sources == (status,)


@pytest.mark.parametrize("down", [0, 1])
def test_with_one_down_at_the_start_it_serves_the_other_and_never_says_empty(a, b, union, down):
    dead, alive = (b, a) if down else (a, b)
    dead.add("api", "h:2")
    instance = alive.add("api", "h:1")
    with dead.outage():
        watcher, empty, heard = union.watch_service("api"), union.watch_service("none"), []
        empty.subscribe(heard.append)
        watcher.wait_ready(2)
        assert watcher.select() == instance and watcher.status.state is State.STALE
        assert watcher.status.sources[down].state is State.STARTING
        with pytest.raises(NotReady, match=union.backends[down].identity()):
            empty.wait_ready(0.5)
        alive.remove(instance)
        assert watcher.snapshot() and heard == []
    assert set(watcher.snapshot()) == {"h:2"} and watcher.status.state is State.LIVE
    assert not empty.snapshot() and len(heard) == 1


def test_a_proof_does_not_count_before_its_change_is_merged(a, b, connect, gate):
    watcher = connect(f"{a.url} {b.url}", ttl=1).watch_service("api")
    watcher.subscribe(lambda change: change.snapshot and gate.wait())
    watcher.wait_ready()
    a._store.commit({"/services/api/1": b"h:1"})
    eventually(lambda: watcher.snapshot())
    b._store.commit({"/services/api/2": b"h:2"})
    time.sleep(1)
    assert watcher.status.state is State.STALE and "listener" in str(watcher.status.last_error)
    gate.set()
    reaches(watcher, {"1", "2"})


def test_the_expiry_after_one_registrys_outage_is_bridged(a, b, union):
    instance = b.add("api", "h:1")
    (watcher := union.watch_service("api")).wait_ready()
    with b.outage():
        b.remove(instance)
    assert not watcher.snapshot() and watcher.select() == instance


def test_each_part_has_its_own_cache_and_relay(etcd, consul, host, connect, name, tmp_path, keep):
    etcd.add_instance(name, "a", 1)
    consul.add_instance(name, "b", 2)
    cable = keep(Cable("consul", consul.server))
    url = f"{etcd.url} {cable.url}"
    shared = connect(url, share=host.folder, cache_dir=tmp_path).watch_service(name)
    reaches(shared, {"a", "b"})
    eventually(lambda: all(each.shared for each in shared.status.sources))
    assert len(host.started) == 2
    eventually(lambda: len(list(tmp_path.glob("*.snapshot"))) == 2)
    cable.swallow()
    watcher = connect(url, cache_dir=tmp_path, ttl=10).watch_service(name)
    assert len(watcher.snapshot()) == 2
    assert [each.state for each in watcher.status.sources] == [State.LIVE, State.STALE]


def test_consul_and_kubernetes_with_names_that_only_one_can_have(consul, kubernetes, connect, name):
    client = connect(f"{kubernetes.url} {consul.url}")
    put(kubernetes, name, "a", [pod("pod")])
    consul.add_instance(name, f"{name}-vm")
    consul.add_instance(f"{name}_Legacy", f"{name}-old")
    reaches(client.watch_service(name), {"pod", f"{name}-vm"})
    reaches(legacy := client.watch_service(f"{name}_Legacy"), {f"{name}-old"})
    assert [each.entries for each in legacy.status.sources] == [0, 1]
    assert {name, f"{name}_Legacy"} <= set(client.services())


def test_a_denial_is_raised_at_once_only_if_all_deny(kubernetes, a, connect, name):
    denied = [kubernetes.url_for("app", namespace) for namespace in ("one", "two")]
    with pytest.raises(AccessDenied, match="namespace=one"):
        connect(" ".join(denied), ready_timeout=60).watch_service(name).snapshot()
    a.add(name, "h:1")
    watcher = connect(f"{denied[0]} {a.url}").watch_service(name)
    assert watcher.select().port == 1 and isinstance(watcher.status.last_error, AccessDenied)


def test_services_are_those_of_all_or_an_error(a, b, union):
    a.add("x", "h:1")
    b.add("x", "h:1")
    b.add("y", "h:1")
    assert union.services() == ["x", "y"]
    with b.outage(), pytest.raises(Unavailable, match=union.backends[1].identity()):
        union.services()


def test_keys_and_locks_are_the_firsts_and_never_fail_over(a, b, union):
    union.put("k", "v")
    with union.lock("l"):
        assert not a.client().lock("l").acquire(0) and b.client().lock("l").acquire(0)
    assert "k" in a.client().watch_prefix("k").snapshot()
    with a.outage():
        for use in (lambda: union.put("k", "w"), lambda: union.lock("m").acquire(0)):
            with pytest.raises(Unavailable):
                use()
    assert not b.client().watch_prefix("k").snapshot()


def test_nothing_starts_before_its_use_and_a_closed_watcher_is_freed(a, b, union):
    threads, watcher = threading.active_count(), union.watch_service("api")
    assert not watcher.started and "starting" in repr(watcher)
    assert threading.active_count() == threads
    watcher.wait_ready()
    reference = weakref.ref(watcher._watch.get())
    watcher.close()
    with pytest.raises(Closed):
        watcher.select()
    assert not [each for each in threading.enumerate() if "watch " in each.name]
    del watcher
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_an_apps_watchers_follow_it_from_several_registries_to_one_and_back(a, b, keep):
    a.add("api", "h:1")
    b.add("api", "h:2")
    app = AppClient(a.url, {"fallback": b.url})
    watcher = keep(app.client).watch_service("api")
    recorder = Recorder(watcher)
    assert [each.port for each in watcher.balancer.candidates()] == [1, 2]
    with AppClient.redirect(b.url):
        assert [each.port for each in watcher.balancer.candidates()] == [2]
        eventually(lambda: set(recorder.changes[-1].snapshot) == {"h:2"})
    assert [each.port for each in watcher.balancer.candidates()] == [1, 2]
    becomes(watcher, State.LIVE)
    eventually(lambda: set(recorder.changes[-1].snapshot) == {"h:1"})


def test_a_forked_child_serves_at_once_and_its_listeners_follow_both(etcd, consul, name):
    etcd.add_instance(name, "a", 1)
    consul.add_instance(name, f"{name}-b", 2)
    program = """
        import os, sys, discovery
        from waiting import eventually
        name, *urls = sys.argv[1:]
        watcher, heard = discovery.Client(urls, ttl=3).watch_service(name), []
        watcher.subscribe(heard.append)
        eventually(lambda: heard and len(heard[-1].snapshot) == 2)
        del heard[:]
        if os.fork() == 0:
            for port, url in enumerate(urls, 3):
                discovery.Client(url).register(discovery.Instance(name, "h", port))
            eventually(lambda: heard and len(heard[-1].snapshot) == 4)
            assert sum(len(change.added) for change in heard) == 2
            assert watcher.status.state.value == "live"
            sys.exit()
        assert os.wait()[1] == 0
    """
    python(program, name, etcd.url, consul.url)


def test_a_quiet_union_stays_live_with_a_ttl_for_each(etcd, consul, keep, name):
    watcher = keep(Client([f"{etcd.url}?ttl=1", f"{consul.url}?ttl=20"])).watch_service(name)
    watcher.wait_ready()
    throughout(2, lambda: watcher.status.state is State.LIVE)


def test_a_child_that_has_idled_waits_for_a_first_sync_of_its_own():
    program = """
        import os, sys, time, discovery
        client = discovery.Client(["memory://a", "memory://b"], ttl=0.3)
        client.put("/services/api/1", "old:1")
        (watcher := client.watch_service("api")).wait_ready()
        if os.fork() == 0:
            client.put("/services/api/1", "new:1")
            time.sleep(0.4)
            kind = sys.modules["discovery_backends.memory.backend"].MemoryConnection
            kind.read = lambda *given, read=kind.read: time.sleep(0.05) or read(*given)
            print(watcher.select().host)
            sys.exit()
        os.wait()
    """
    assert python(program).stdout == "new\n"
