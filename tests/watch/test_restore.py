"""History that goes backwards, or is replaced by another."""

import pytest

from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.waiting import TTL, Recorder, reaches


@pytest.mark.parametrize("overtaken", [False, True], ids=["behind", "overtaken"])
@pytest.mark.parametrize("disaster", ["wipe", "restore"])
def test_a_replaced_history_is_noticed(single, keep, connect, disaster, overtaken):
    single.put("k/base", b"0")
    single.back_up()
    for n in range(30):
        single.put("k/lost", b"%d" % n)
    cable = keep(Cable(single.kind, single.server))
    watcher = connect(cable).watch_prefix("k/")
    recorder, revision = Recorder(watcher), watcher.status.revision

    cable.cut()
    getattr(single, disaster)()
    single.put("k/base", b"0")
    single.put("k/other", b"1")  # as many keys as before, all written before the old cursor
    for n in range(60 * overtaken):
        single.put("elsewhere" if single.kind == "etcd" else "k/other", b"%d" % (n % 2))
    cable.mend()

    reaches(watcher, {"k/base": b"0", "k/other": b"1"}, within=TTL)
    recorder.heard([({"k/other": b"1"}, {}, {"k/lost": b"29"})])
    assert (watcher.status.revision > revision) == overtaken
    single.put("k/next", b"2")
    reaches(watcher, {"k/base": b"0", "k/other": b"1", "k/next": b"2"}, within=TTL / 2)


def test_the_same_keys_at_the_same_revisions_with_other_values_are_noticed(keep, connect):
    etcd = keep(Etcd())
    etcd.put("k/a", b"old")
    cable = keep(Cable("etcd", etcd.server))
    watcher = connect(cable, audit_interval=4).watch_prefix("k/")
    watcher.wait_ready()
    cable.cut()
    etcd.wipe()
    etcd.put("k/a", b"new")
    cable.mend()
    reaches(watcher, {"k/a": b"new"}, within=4 + TTL / 4)


def test_a_consul_snapshot_restored_under_a_live_connection_is_noticed(keep, connect):
    consul = keep(Consul())
    consul.add_instance("web", "a")
    backup = consul.http("GET", "/v1/snapshot")
    consul.add_instance("web", "b")
    watcher = connect(consul).watch_service("web")
    reaches(watcher, {"a", "b"})
    consul.http("PUT", "/v1/snapshot", backup)
    reaches(watcher, {"a"}, within=TTL)
    consul.add_instance("web", "c")
    reaches(watcher, {"a", "c"}, within=TTL)


def test_a_recursive_delete_of_a_parent_prefix_is_noticed(consul, connect, name):
    consul.put(f"{name}/sub/early", b"1")
    consul.delete(f"{name}/sub/early")  # its tombstone is the index that the prefix falls back to
    consul.put(f"{name}/sub/a", b"1")
    watcher = connect(consul).watch_prefix(f"{name}/sub/")
    reaches(watcher, {f"{name}/sub/a": b"1"})
    consul.http("DELETE", f"/v1/kv/{name}/?recurse")
    reaches(watcher, {}, within=TTL)
    consul.put(f"{name}/sub/b", b"2")
    reaches(watcher, {f"{name}/sub/b": b"2"}, within=TTL)
