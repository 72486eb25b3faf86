"""With `share=`, nothing changes for the application."""

import json
import pickle
import threading

import psutil
import pytest

import discovery
from discovery import ConfigError, Instance, State, WatchRefused, relay
from testbed.cable import Cable
from tests.support.sharing import Worker, goes
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


def test_services_prefixes_and_members_are_what_a_direct_client_has(real, share, connect, name):
    direct, shared = connect(real), share(real)
    web = Instance(name, "::1", 80, id="é 1", tags=["v2"], meta={"zone": "ü"}, weight=7)
    registration = direct.register(web)
    real.put(f"{name}/a", b"\xff\0")
    pairs = [
        [each.watch_service(name) for each in (direct, shared)],
        [each.watch_prefix(f"{name}/") for each in (direct, shared)],
        [each.watch_members() for each in (direct, shared)],
    ]
    for ours, theirs in pairs:
        expected = dict(eventually(ours.snapshot))
        reaches(theirs, expected)
        assert (ours.status.shared, theirs.status.shared) == (False, True)
        assert theirs.status.endpoint == ours.status.endpoint
    service, prefix = pairs[0][1], pairs[1][1]
    assert service.select() == service.select(key="k") == web
    recorder, threads = Recorder(prefix), []
    prefix.subscribe(lambda change: threads.append(threading.current_thread().name))
    eventually(lambda: threads)
    real.transact({f"{name}/a": None, f"{name}/b": b""})
    recorder.heard([({f"{name}/b": b""}, {}, {f"{name}/a": b"\xff\0"})])
    eventually(lambda: threads[1:] == [f"discovery-watch prefix '{name}/'"])
    eventually(lambda: pairs[1][0].snapshot().revision == prefix.snapshot().revision)
    registration.close()
    reaches(service, {})
    throughout(TTL * 1.2, lambda: all(w.status.last_error is None for _, w in pairs))
    assert recorder.states == [State.LIVE] and shared.session.status.state is State.LIVE
    assert (prefix.status.resyncs, prefix.status.resumes) == (0, 0)


def test_a_process_that_only_watches_has_no_connection_and_no_client_library(real, keep, host):
    worker = Worker(keep, real.url, host.folder, "k/")
    eventually(worker.is_shared)
    assert worker.ask("client.watch_service('consul').wait_ready()") == "None"
    assert worker.ask("client.watch_members().wait_ready()") == "None"
    eventually(lambda: worker.ask("client.session.status.state.value") == "live")
    loaded = "{'grpc', 'etcd3', 'consul', 'requests', 'google'} & sys.modules.keys()"
    assert worker.ask(loaded) == "set()"
    assert psutil.Process(worker.process.pid).net_connections("inet") == []


def test_registrations_and_writes_stay_direct(real, keep, host, share, name):
    worker = Worker(keep, real.url, host.folder, name)
    eventually(worker.is_shared)
    worker.ask(f"client.put({name!r}, 'x')")
    worker.ask(f"client.register(discovery.Instance({name!r}, 'h', 80, id='a')).wait_ready()")
    client = share(real)
    reaches(client.watch_prefix(name), {name: b"x"})
    reaches(service := client.watch_service(name), {"a"})
    assert worker.is_shared()
    worker.process.kill()
    reaches(service, {}, within=TTL + 2)
    assert len(host.started) == 1


def test_keys_that_are_no_text_and_records_that_cannot_be_read(etcd, share, connect, name):
    root = f"/services/{name}/".encode()
    etcd.transact({root + b"\xff": b"h:1", root + b"bad": b"no address"})
    direct, shared = connect(etcd).watch_service(name), share(etcd).watch_service(name)
    for key, value, skipped in [
        (b"worse", b"", 2),
        (b"bad", b"h:2", 1),
        (b"\xff", b"{", 2),
        (b"worse", None, 1),
        (b"\xff", b"h:3", 0),
    ]:
        shared.wait_ready()
        etcd.transact({root + key: value})
        eventually(lambda n=skipped: shared.status.skipped == direct.status.skipped == n)
        reaches(shared, dict(direct.snapshot()))
    assert set(shared.snapshot()) == {"bad", "\udcff"} and shared.status.resyncs == 0


def test_decode_runs_in_the_worker(etcd, share, host, name):
    def decode(service, id, value):
        return Instance(service, *json.loads(value), id=id)

    etcd.transact({f"/services/{name}/a": b'["h", 1]', f"/services/{name}/b": b"h:2"})
    custom, plain = share(etcd, decode=decode).watch_service(name), share(etcd).watch_service(name)
    reaches(custom, {"a": Instance(name, "h", 1, id="a")})
    reaches(plain, {"b"})
    assert custom.status.shared and custom.status.skipped == 1
    etcd.transact({f"/services/{name}/a": None, f"/services/{name}/b": b'["h", 2]'})
    reaches(custom, {"b"})
    assert len(host.started) == 1


def test_a_large_state_and_a_large_change_arrive_whole(etcd, share, name):
    values = {f"{name}/{n}": bytes([n % 256]) * 3000 for n in range(1500)}
    etcd.fill(values)
    recorder = Recorder(watcher := share(etcd).watch_prefix(f"{name}/"))
    assert dict(recorder.changes[0].added) == values
    etcd.transact(big := {f"{name}/{n}": b"y" * 400_000 for n in range(3)})
    recorder.heard([({}, big, {})])
    assert watcher.status.shared


def test_a_worker_boots_from_the_disk_cache_during_an_outage(real, keep, share, name, tmp_path):
    cable = keep(Cable(real.kind, real.server))
    real.add_instance(name, "a")
    with share(cable, cache_dir=tmp_path) as first:
        reaches(first.watch_service(name), {"a"})
        eventually(lambda: list(tmp_path.glob("*.snapshot")))
    cable.cut()
    watcher = share(cable, cache_dir=tmp_path, ttl=TTL + 1).watch_service(name)  # a new watch
    assert watcher.select().id == "a"
    assert (watcher.status.state, watcher.status.shared) == (State.STALE, True)
    cable.mend()
    goes(watcher, "shared", within=TTL + 1)


def test_a_worker_that_joins_during_an_outage_bridges_the_expiry_after_it(real, keep, share, name):
    cable = keep(Cable(real.kind, real.server))
    real.add_instance(name, "a")
    reaches(earlier := share(cable).watch_service(name), {"a"})
    cable.cut()
    becomes(earlier, State.STALE)
    watcher = share(cable).watch_service(name)
    instance = watcher.select()
    real.remove_instance(name, "a")
    cable.mend()
    reaches(watcher, {})
    assert list(watcher.balancer.candidates()) == [instance]


def test_each_client_has_its_own_limits(real, share, host, name):
    real.transact({f"{name}/{n}": b"" for n in range(3)})
    share(real).watch_prefix(name).wait_ready()
    with pytest.raises(WatchRefused, match="max_entries=2"):
        share(real, max_entries=2).watch_prefix(name).wait_ready(None)
    assert len(host.started) == 1


def test_a_listener_that_blocks_makes_only_its_own_watch_stale(etcd, share, name, gate):
    client = share(etcd)
    blocked, other = client.watch_prefix(f"{name}/a"), client.watch_prefix(f"{name}/")
    Recorder(blocked)
    blocked.subscribe(lambda change: change.added and gate.wait())
    etcd.put(f"{name}/a", b"1")
    becomes(blocked, State.STALE, within=TTL + 1)
    assert "listener is blocking" in str(blocked.status.last_error)
    etcd.put(f"{name}/a", b"2")
    reaches(other, {f"{name}/a": b"2"})
    gate.set()
    reaches(blocked, {f"{name}/a": b"2"}, within=TTL)


def test_a_closed_watch_and_then_the_relay_leave_after_their_last_worker(etcd, share, host):
    client = share(etcd)
    for prefix in "ab":
        client.watch_prefix(prefix).wait_ready()
    client.watch_prefix("a").close()
    eventually(lambda: [w.target.prefix for w in relay.status(client.backend).watches] == ["b"])
    client.close()
    eventually(lambda: not host.relays)
    assert not list(host.folder.glob("*.sock")) and "Traceback" not in host.log


def test_it_is_off_unless_asked_for_and_starts_nothing_until_used(host, connect, etcd, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(host.folder))
    goes(connect(etcd).watch_prefix("k"), "direct")
    goes(connect(f"{etcd.url}?share=true", share=False).watch_prefix("k"), "direct")
    goes(connect("memory://?share=true").watch_prefix("k"), "direct")  # it needs no relay
    connect(f"{etcd.url}?share=true").watch_prefix("k")
    assert list(host.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [("TRUE", True), (" yes", True), (1, True), ("off", False), ("", False), ("/a/../b/", "/b")],
)
def test_share_as_people_type_it(given, expected):
    assert discovery.Client("etcd://a", share=given).backend.settings.share == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [("ture", "true, false or a directory"), ("/" + "é" * 50, "too long .* at most 85 bytes")],
)
def test_a_share_that_cannot_work_is_refused_at_once(given, cause):
    with pytest.raises(ConfigError, match=cause):
        discovery.Client("etcd://a", share=given)


def test_the_longest_directory_works(etcd, connect, host):
    host.folder /= "d" * (85 - len(str(host.folder)) - 1)
    goes(connect(etcd, share=host.folder).watch_prefix("k"), "shared")


def test_a_status_from_before_sharing_unpickles(discovery_registry):
    status = discovery_registry.client().watch_prefix("k").status
    state = status.__getstate__()
    del state["shared"]
    (old := object.__new__(discovery.Status)).__setstate__(state)
    assert old == status == pickle.loads(pickle.dumps(status))


def test_on_consul_a_slow_listener_skips_states_as_it_would_without_a_relay(
    consul, share, name, gate
):
    recorder = Recorder(watcher := share(consul).watch_prefix(name))
    watcher.subscribe(lambda change: change.added and gate.wait())
    other = share(consul).watch_prefix(name)
    for n in range(10):
        consul.transact({f"{name}/{n}": b"", f"{name}/{n - 1}": None})
        reaches(other, {f"{name}/{n}": b""})
    gate.set()
    recorder.heard([({f"{name}/0": b""}, {}, {}), ({f"{name}/9": b""}, {}, {f"{name}/0": b""})])
