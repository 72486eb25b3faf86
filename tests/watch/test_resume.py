"""A lost connection, a restart, and history that is compacted meanwhile."""

import pytest

from discovery import State
from testbed.cable import Cable
from testbed.etcd import Etcd
from testbed.meddlers import EtcdMeddler
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, repeating


@pytest.fixture
def own_etcd(keep):
    return keep(Etcd())


@pytest.mark.parametrize("fault", ["cut", "restart"])
def test_etcd_resumes_with_each_event_once_and_without_the_values(own_etcd, keep, connect, fault):
    own_etcd.fill({f"k/big{n}": bytes(10_000) for n in range(200)})
    cable = keep(Cable("etcd", own_etcd.server))
    watcher = connect(cable).watch_prefix("k/")
    recorder = Recorder(watcher)
    own_etcd.put("k/before", b"0")
    recorder.heard([({"k/before": b"0"}, {}, {})])
    downloaded = cable.downloaded
    assert downloaded > 2_000_000

    cable.cut()
    if fault == "restart":
        own_etcd.kill()
        own_etcd.start()
    own_etcd.put("k/brief", b"1")
    own_etcd.put("k/brief", b"2")
    own_etcd.transact({"k/brief": None, "k/x": b"3", "k/y": b"3"})
    cable.mend()

    recorder.heard(
        [
            ({"k/before": b"0"}, {}, {}),
            ({"k/brief": b"1"}, {}, {}),
            ({}, {"k/brief": b"2"}, {}),
            ({"k/x": b"3", "k/y": b"3"}, {}, {"k/brief": b"2"}),
        ]
    )
    assert (watcher.status.resumes, watcher.status.resyncs) == (1, 0)
    assert cable.downloaded - downloaded < 20_000


def test_cuts_under_constant_writes_keep_the_order(real, keep, connect, name):
    cable = keep(Cable(real.kind, real.server))
    watcher = connect(cable).watch_prefix(f"{name}/")
    recorder, keys = Recorder(watcher), (f"{name}/a", f"{name}/b")
    with repeating(lambda n: real.transact(dict.fromkeys(keys, b"%d" % n)), pause=0.01) as writes:
        for cuts in range(1, 7):
            heard = len(recorder.changes)
            eventually(lambda heard=heard: len(recorder.changes) > heard + 2)
            cable.drop_connections()
            eventually(lambda cuts=cuts: watcher.status.resumes >= cuts, within=TTL)
    last = dict.fromkeys(keys, b"%d" % (len(writes) - 1))
    eventually(lambda: recorder.changes[-1].snapshot == last)
    pairs = [[int(value) for value in c.snapshot.values()] for c in recorder.changes[1:]]
    assert all(a == b for a, b in pairs)
    seen = [a for a, _ in pairs]
    # Consul has no events, only states, so it may skip some.
    assert seen == (list(range(len(writes))) if real.kind == "etcd" else sorted(set(seen)))
    assert watcher.status.resyncs == 0


def test_a_restart_with_nothing_new_is_not_heard(single, connect):
    single.add_instance("web", "a")
    watcher = connect(single).watch_service("web")
    recorder = Recorder(watcher)
    single.kill()
    single.start()
    eventually(lambda: watcher.status.resumes, within=TTL)
    single.add_instance("web", "b")
    reaches(watcher, {"a", "b"})
    eventually(lambda: recorder.steps)
    assert [[i.id for i in added.values()] for added, _, _ in recorder.steps] == [["b"]]
    assert watcher.status.resyncs == 0


def test_compaction_in_an_outage_gives_just_the_difference(own_etcd, keep, connect):
    before = {f"k/{n:03}": b"1" for n in range(300)}
    own_etcd.fill(before)
    cable = keep(Cable("etcd", own_etcd.server))
    watcher = connect(cable).watch_prefix("k/")
    recorder = Recorder(watcher)
    after = {**before, "k/001": b"2", "k/new": b"3"}
    del after["k/000"]

    def is_whole(n):
        assert dict(watcher.snapshot()) in (before, after)

    with repeating(is_whole):
        cable.cut()
        own_etcd.delete("k/000")
        own_etcd.put("k/001", b"2")
        own_etcd.put("k/new", b"3")
        own_etcd.compact()
        cable.mend()
        recorder.heard([({"k/new": b"3"}, {"k/001": b"2"}, {"k/000": b"1"})])
    assert (watcher.status.resyncs, watcher.status.repairs) == (1, 0)


@pytest.mark.parametrize("moment", ["in the outage", "between the audit and the watch"])
def test_a_delete_at_the_compaction_revision_is_not_lost(own_etcd, keep, connect, moment):
    own_etcd.transact({"k/stays": b"1", "k/goes": b"1"})

    def delete_and_compact():
        own_etcd.delete("k/goes")
        own_etcd.compact()

    # With this ttl, no proof comes to the rescue: the stream itself must not lose the delete.
    client = connect(cable := keep(Cable("etcd", own_etcd.server)), ttl=600)
    watcher = client.watch_prefix("k/")
    recorder = Recorder(watcher)
    if moment == "in the outage":
        cable.cut()
        delete_and_compact()
        cable.mend()
    else:
        source = watcher._watch.get().loop.source
        eventually(lambda: (each := source._follower) and each.stream and each.stream._call)
        audit = source._audit
        source._audit = lambda *args, **kwargs: (audit(*args, **kwargs), delete_and_compact())
        cable.drop_connections()
    recorder.heard([({}, {}, {"k/goes": b"1"})])
    assert watcher.status.resyncs == 1


@pytest.mark.parametrize("compact", [False, True], ids=["written", "compacted"])
def test_a_paged_read_is_of_one_revision(own_etcd, keep, connect, compact):
    before = {f"k/{n:03}": b"1" for n in range(300)}
    own_etcd.fill(before)
    proxy, pages = keep(EtcdMeddler(own_etcd)), []

    def between_pages(request):
        pages.append(request.key)
        if len(pages) == 2:
            own_etcd.transact({"k/000": b"2", "k/299": b"2"})
            if compact:
                own_etcd.compact()

    proxy.before_range = between_pages
    watcher, changes = connect(proxy).watch_prefix("k/"), []
    watcher.subscribe(changes.append)
    after = {**before, "k/000": b"2", "k/299": b"2"}
    eventually(lambda: changes and changes[-1].snapshot == after)
    assert pages[1] > b"k/000"
    assert [dict(change.snapshot) for change in changes] == (
        [after] if compact else [before, after]
    )


def test_a_quiet_prefix_stays_ahead_of_compaction(own_etcd, keep, connect):
    cable = keep(Cable("etcd", own_etcd.server))
    watcher = connect(cable).watch_prefix("k/")
    watcher.wait_ready()
    for _ in range(5):
        revision = own_etcd.transact({"elsewhere": b"1"})
    eventually(lambda: watcher.status.revision == revision, within=TTL)
    own_etcd.compact()
    cable.drop_connections()
    eventually(lambda: watcher.status.resumes)
    assert watcher.status.resyncs == 0


def test_replies_over_four_mebibytes_arrive(etcd, keep, connect, name):
    cable = keep(Cable("etcd", etcd.server))
    following = connect(cable).watch_prefix(name)
    following.wait_ready()
    cable.cut()
    values = {f"{name}/{n}": bytes([n]) * 1_000_000 for n in range(6)}
    for key, value in values.items():
        etcd.put(key, value)
    cable.mend()
    reaches(following, values)
    reaches(connect(etcd).watch_prefix(name), values)
    assert following.status.resyncs == 0


def test_the_memory_registry_resumes_and_resyncs_like_etcd(memory, connect):
    watcher = connect(memory).watch_prefix("k/")
    recorder = Recorder(watcher)
    for compact in (False, True):
        memory.stop()
        memory.put("k/a", b"1%d" % compact)
        memory.put("k/a", b"2%d" % compact)
        if compact:
            memory.compact()
        memory.start()
        reaches(watcher, {"k/a": b"2%d" % compact})
    recorder.heard([({"k/a": b"10"}, {}, {}), ({}, {"k/a": b"20"}, {}), ({}, {"k/a": b"21"}, {})])
    assert (watcher.status.resumes, watcher.status.resyncs) == (1, 1)
    becomes(watcher, State.LIVE)
