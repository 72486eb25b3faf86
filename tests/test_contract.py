"""What every backend does alike, seen through the public API."""

import pkgutil
import time

import pytest

import discovery
from discovery import Instance, NoInstances, RegistrationState, State

from .support.background import repeating
from .support.registries import KINDS
from .support.waiting import TTL, Recorder, becomes, crash, eventually, reaches, throughout

EXAMPLE = "discovery_sqlite.testing:Registry"
RELEASED = "tests.released.backend:Registry"


def pytest_generate_tests(metafunc):
    given = metafunc.config.getoption("registry")
    if given and ":" not in given:
        pytest.fail(f"--registry takes MODULE:CLASS, such as {EXAMPLE}", pytrace=False)
    metafunc.parametrize("kind", [given] if given else [*KINDS, EXAMPLE, RELEASED])


@pytest.fixture
def own_registry(kind, keep):
    return keep((KINDS.get(kind) or pkgutil.resolve_name(kind))())


@pytest.fixture
def registry(kind, request):
    return request.getfixturevalue(kind if kind in KINDS else "own_registry")


def test_a_prefix_has_full_keys_and_bytes_and_nothing_from_outside(registry, connect, name):
    client = connect(registry)
    client.put(f"{name}/a", b"\x00\xff")
    client.put(f"{name}/deep/b", "é")
    client.put(f"{name}/empty", b"")
    client.put(f"{name}0", b"a neighbour")
    assert dict(client.watch_prefix(f"{name}/").snapshot()) == {
        f"{name}/a": b"\x00\xff",
        f"{name}/deep/b": "é".encode(),
        f"{name}/empty": b"",
    }


def test_listeners_hear_everything_first_and_then_each_step(registry, connect, name):
    client, a, b = connect(registry), f"{name}/a", f"{name}/b"
    client.put(a, b"1")
    watcher = client.watch_prefix(f"{name}/")
    recorder = Recorder(watcher)
    assert dict(recorder.changes[0].added) == {a: b"1"}
    steps = []
    for write, step in [
        (lambda: client.put(b, b"2"), ({b: b"2"}, {}, {})),
        (lambda: client.put(a, b"3"), ({}, {a: b"3"}, {})),
        (lambda: client.delete(b), ({}, {}, {b: b"2"})),
        (lambda: client.delete(a), ({}, {}, {a: b"3"})),
    ]:
        write()
        steps.append(step)
        recorder.heard(steps)
    revisions = [change.snapshot.revision for change in recorder.changes]
    assert revisions == sorted(set(revisions))
    assert dict(recorder.changes[0].snapshot) == {a: b"1"}


def test_writes_that_change_nothing_are_not_heard(registry, connect, name):
    client = connect(registry)
    client.put(f"{name}/a", b"1")
    recorder = Recorder(client.watch_prefix(f"{name}/"))
    client.put(f"{name}/a", b"1")
    client.delete(f"{name}/absent")
    client.put(f"{name}/b", b"2")
    recorder.heard([({f"{name}/b": b"2"}, {}, {})])


def test_a_transaction_is_never_seen_half_applied(registry, connect, name):
    keys = [f"{name}/{n}" for n in range(40)]
    watcher = connect(registry).watch_prefix(f"{name}/")
    recorder = Recorder(watcher)

    def whole(snapshot):
        assert len(snapshot) in (0, 40) and len(set(snapshot.values())) <= 1

    with repeating(lambda n: whole(watcher.snapshot())):
        for round in range(30):
            registry.transact(dict.fromkeys(keys, None if round % 5 == 3 else b"%d" % round))
        reaches(watcher, dict.fromkeys(keys, b"29"))
    for change in recorder.changes:
        whole(change.snapshot)


def test_select_raises_only_while_the_service_is_empty(registry, connect, name):
    watcher = connect(registry).watch_service(name)

    def agrees_with_the_snapshot(n):
        before = watcher.snapshot()
        try:
            watcher.select()
        except NoInstances:
            assert not before or watcher.snapshot() is not before

    with repeating(agrees_with_the_snapshot):
        for round in range(15):
            with pytest.raises(NoInstances, match=name):
                watcher.select()
            ids = {f"{name}-{round}-{n}" for n in range(3)}
            for id in ids:
                registry.add_instance(name, id, port=8000 + int(id[-1]))
            reaches(watcher, ids, within=TTL)
            assert {watcher.select().id for _ in range(3)} == ids
            for id in ids:
                registry.remove_instance(name, id)
            reaches(watcher, set(), within=TTL)
    assert watcher.status.resyncs == 0


def test_a_registered_instance_arrives_whole_and_leaves_on_close(registry, connect, name):
    instance = Instance(name, "::1", 8000, tags=["v2", "é"], meta={"zone": "a b"}, weight=3)
    watcher = connect(registry).watch_service(name)
    with connect(registry).register(instance) as registration:
        registration.wait_ready()
        reaches(watcher, {"[::1]:8000": instance})
    assert registration.status.state is RegistrationState.CLOSED
    reaches(watcher, {}, within=TTL / 3)


def test_a_registration_lasts_exactly_as_long_as_it_is_renewed(registry, connect, name):
    owner, watcher = connect(registry), connect(registry).watch_service(name)
    owner.register(Instance(name, "127.0.0.1", 80))
    reaches(watcher, {"127.0.0.1:80"})
    throughout(TTL * 1.5, watcher.snapshot)
    crash(owner)
    reaches(watcher, set(), within=TTL + 1)  # etcd looks for expired leases twice a second


def test_services_do_not_reach_into_each_other(registry, connect, name):
    client = connect(registry)
    names = [name + tail for tail in ("", "-v2", "/v2", "%2Fv2", ".x", ' "é" ?#&')]
    for each in names:
        client.register(Instance(each, "127.0.0.1", 80, id="../a/b c")).wait_ready()
    for each in names:
        found = list(client.watch_service(each).snapshot().values())
        assert found == [Instance(each, "127.0.0.1", 80, id="../a/b c")]


@pytest.mark.parametrize("writes", ["none", "inside", "outside"])
def test_a_healthy_registry_never_reads_stale(registry, connect, name, writes):
    client = connect(registry, audit_interval=1)
    watcher, service = client.watch_prefix(f"{name}/"), client.watch_service(name)
    recorder = Recorder(watcher)
    service.wait_ready()
    becomes(client.session, State.LIVE)

    def write(n):
        if writes != "none":
            client.put(f"{name}/{n % 7}" if writes == "inside" else f"other-{name}", str(n))

    with repeating(write, pause=0.005):
        subjects = (watcher, service, client.session)
        throughout(2 * TTL, lambda: all(s.status.state is State.LIVE for s in subjects))
    assert recorder.states == [State.LIVE]
    for status in (watcher.status, service.status):
        assert (status.resumes, status.resyncs, status.last_error) == (0, 0, None)


def test_an_outage_is_reported_and_survived(own_registry, connect):
    own_registry.transact({"k/a": b"1"})
    client = connect(own_registry)
    watcher, heard = client.watch_prefix("k/"), []
    recorder = Recorder(watcher)
    becomes(client.session, State.LIVE)
    client.session.subscribe(lambda status: heard.append(status.state))

    own_registry.stop()
    time.sleep(TTL)
    assert watcher.status.state is client.session.status.state is State.STALE
    assert isinstance(watcher.status.last_error, discovery.Unavailable)
    assert dict(watcher.snapshot()) == {"k/a": b"1"}
    with pytest.raises(discovery.Unavailable):
        client.put("k/b", b"lost")

    own_registry.start()
    own_registry.transact({"k/b": b"2"})
    reaches(watcher, {"k/a": b"1", "k/b": b"2"}, within=TTL)
    recorder.heard([({"k/b": b"2"}, {}, {})])
    eventually(lambda: recorder.states == heard == [State.LIVE, State.STALE, State.LIVE])


def test_a_wiped_registry_is_noticed(own_registry, connect):
    for n in range(20):  # all different, or Consul's index would stay within the new one's reach
        own_registry.transact({f"k/{n % 2}": b"old %d" % n})
    watcher = connect(own_registry).watch_prefix("k/")
    watcher.wait_ready()
    own_registry.wipe()
    own_registry.transact({"k/new": b"1"})
    reaches(watcher, {"k/new": b"1"}, within=TTL)
    assert watcher.status.resyncs == 1


def test_an_expired_session_is_replaced_and_no_watcher_minds(registry, connect, name):
    client = connect(registry)
    recorder = Recorder(client.watch_prefix(name))
    first = eventually(lambda: client.session.status.id)
    registry.expire_session(first)
    eventually(lambda: client.session.status.id not in (first, None), within=TTL)
    assert client.session.status.expirations == 1
    assert recorder.states == [State.LIVE]
