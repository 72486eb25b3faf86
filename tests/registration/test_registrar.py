"""Start-up probation: a supervisor that restarts slowly removes nothing that is healthy."""

import sys
import time

import pytest

from discovery import Check, Closed, ConfigError, Instance
from tests.support.commands import prints, running
from tests.support.waiting import TTL, Recorder, crash, eventually, reaches, throughout


def web(name, id):
    return Instance(name, "127.0.0.1", 80, id=id, tags=["t"], meta={"k": "v"})


@pytest.fixture
def predecessor(connect, name):
    """Leaves records behind, as a process of the owner `name` that was killed would."""

    def leave(registry, *ids, owner=name, **options):
        client = connect(registry, **options)
        registrar = client.registrar(owner)
        for registration in [registrar.register(web(name, id)) for id in ids]:
            registration.wait_ready()
        crash(client)

    return leave


def test_a_kill_and_a_slow_restore_cause_no_flap(real, keep, connect, name):
    code = f"""
import discovery, time
registrar = discovery.Client({real.url!r}, ttl={TTL}).registrar({name!r})
for id in "abc":
    instance = discovery.Instance({name!r}, "127.0.0.1", 80, id=id, tags=["t"], meta={{"k": "v"}})
    registrar.register(instance).wait_ready()
print("ready", flush=True)
time.sleep(60)
"""
    old = keep(running([sys.executable, "-c", code]))
    prints(old, "ready")
    watcher = connect(real).watch_service(name)
    recorder = Recorder(watcher)
    old.kill()
    old.wait()

    registrar = connect(real).registrar(name, probation=60)
    for id in "ab":
        throughout(TTL * 0.8, lambda: len(watcher.snapshot()) == 3)
        slow_to_pass = Check(lambda: time.sleep(0.3) or True)
        registrar.register(web(name, id), slow_to_pass).wait_ready()
    throughout(0.5, lambda: recorder.steps == [])

    assert registrar.on_probation
    registrar.restored()
    recorder.heard([({}, {}, {"c": web(name, "c")})])
    assert not registrar.on_probation


def test_probation_runs_out_by_itself(registry, connect, name, predecessor):
    predecessor(registry, "a", "b")
    watcher = connect(registry).watch_service(name)
    recorder = Recorder(watcher)
    connect(registry).registrar(name, probation=TTL * 1.5).register(web(name, "a"))
    throughout(TTL * 1.4, lambda: len(watcher.snapshot()) == 2)
    reaches(watcher, {"a"}, within=TTL / 2)
    recorder.heard([({}, {}, {"b": web(name, "b")})])


def test_probation_counts_from_the_first_contact(memory, connect, name, predecessor):
    predecessor(memory, "a")
    memory.stop()
    registrar = connect(memory).registrar(name, probation=1)
    throughout(1.5, lambda: registrar.on_probation)
    memory.start()
    watcher = connect(memory).watch_service(name)
    throughout(0.9, lambda: "a" in watcher.snapshot())
    reaches(watcher, {}, within=TTL)


@pytest.mark.parametrize("when", ["at once", "after inheriting"])
def test_what_is_explicitly_deregistered_goes_on_probation_too(
    registry, connect, name, predecessor, when
):
    predecessor(registry, "a", "b", ttl=30)
    version, registrar = registry.version(name), connect(registry).registrar(name)
    if when == "after inheriting":
        eventually(lambda: registry.version(name) != version)
    registrar.deregister(name, "b")
    watcher = connect(registry).watch_service(name)
    throughout(TTL / 2, lambda: set(watcher.snapshot()) == {"a"})


def test_an_inherited_instance_whose_check_fails_is_withdrawn(registry, connect, name, predecessor):
    predecessor(registry, "a", ttl=30)
    connect(registry).registrar(name).register(web(name, "a"), Check(bool, interval=0.05))
    reaches(connect(registry).watch_service(name), {}, within=TTL)


def test_an_unhealthy_record_is_not_revived(consul, connect, name, predecessor):
    predecessor(consul, "b")
    # It is left to expire: if we failed its check, a heartbeat still on its way could undo that.
    eventually(lambda: consul.query("/v1/agent/checks")[f"service:{name}:b"]["Status"] != "passing")
    predecessor(consul, "a", ttl=30)
    watcher = connect(consul).watch_service(name)
    reaches(watcher, {"a"})  # the agent tells the catalog a moment later
    registrar = connect(consul).registrar(name)
    throughout(TTL / 2, lambda: set(watcher.snapshot()) == {"a"})
    registrar.restored()
    eventually(lambda: consul.query(f"/v1/catalog/service/{name}") == [])


def test_it_keeps_sweeping_but_only_its_owners_records(registry, connect, name, predecessor):
    registry.add_instance(name, "foreign")
    predecessor(registry, "other-owner", owner=name + "-2", ttl=30)
    connect(registry).register(web(name, "plain")).wait_ready()
    straggler = connect(registry, ttl=30)
    stragglers_registrar = straggler.registrar(name)

    registrar = connect(registry, audit_interval=1).registrar(name, probation=0)
    registrar.register(web(name, "declared")).wait_ready()
    for id in ("foreign", "other-owner", "plain"):
        registrar.deregister(name, id)
    watcher = connect(registry).watch_service(name)
    recorder = Recorder(watcher)

    stragglers_registrar.register(web(name, "late"))
    eventually(lambda: recorder.steps)
    crash(straggler)
    reaches(watcher, {"foreign", "other-owner", "plain", "declared"}, within=TTL)
    assert list(recorder.steps[0][0]) == ["late"]


def test_an_old_process_never_sweeps_its_successors_records(registry, connect, name):
    old = connect(registry, audit_interval=0.2).registrar(name, probation=0)
    old.register(web(name, "both")).wait_ready()
    new = connect(registry).registrar(name)
    for id in ("both", "new"):
        new.register(web(name, id)).wait_ready()
    recorder = Recorder(connect(registry).watch_service(name))
    throughout(1, lambda: recorder.steps == [])
    old.close()
    throughout(0.5, lambda: recorder.steps == [])


@pytest.mark.parametrize("successor", [True, False], ids=["successor", "none"])
@pytest.mark.parametrize("client_closes", [True, False], ids=["exits", "lives on"])
def test_a_handover_leaves_records_to_a_successor_or_to_expire(
    registry, connect, name, successor, client_closes
):
    client = connect(registry)
    registrar = client.registrar(name)
    registrar.register(web(name, "a")).wait_ready()
    client.register(web(name + "-plain", "p")).wait_ready()
    watcher = connect(registry).watch_service(name)
    recorder, plain = Recorder(watcher), Recorder(connect(registry).watch_service(name + "-plain"))

    registrar.close(deregister=False)
    if client_closes:
        client.close()
    throughout(TTL / 6, lambda: "a" in watcher.snapshot())
    if successor:
        connect(registry).registrar(name)
        throughout(TTL + 1, lambda: recorder.steps == [])
    else:
        reaches(watcher, {}, within=TTL + 1)
    assert len(plain.steps) == client_closes


def test_close_withdraws_the_declared_but_a_crash_hands_over(memory, connect, name, predecessor):
    predecessor(memory, "inherited")
    watcher = connect(memory).watch_service(name)
    with connect(memory).registrar(name) as registrar:
        registrar.register(web(name, "declared")).wait_ready()
    reaches(watcher, {"inherited"}, within=TTL / 3)
    with pytest.raises(Closed):
        registrar.register(web(name, "declared"))

    with pytest.raises(ZeroDivisionError), connect(memory) as client:
        client.registrar(name).register(web(name, "declared")).wait_ready()
        raise ZeroDivisionError
    assert "declared" in connect(memory).watch_service(name).snapshot()


def test_one_instance_has_one_holder_in_a_client(memory, connect, name):
    client = connect(memory)
    client.register(web(name, "a"))
    with pytest.raises(ConfigError, match="already registered"):
        client.registrar(name).register(web(name, "a"))


def test_a_supervisor_that_crashes_as_it_starts_removes_nothing(memory, connect, name, predecessor):
    predecessor(memory, "a")
    memory.stop()
    registrar = connect(memory).registrar(name)
    registrar.register(web(name, "a"), Check(bool, interval=60))
    registrar.close(deregister=False)
    memory.start()
    watcher = connect(memory).watch_service(name)
    throughout(TTL / 2, lambda: "a" in watcher.snapshot())


def test_a_slow_check_and_an_early_end_of_probation_cause_no_flap(
    registry, predecessor, connect, name
):
    predecessor(registry, "a")
    recorder, client = Recorder(connect(registry).watch_service(name)), connect(registry)
    with client._runtime.get().registrations.desired.changed:  # all before the first scan
        registrar = client.registrar(name)
        slow = Check(lambda: time.sleep(TTL + 1) or True, timeout=2 * TTL)
        registrar.register(web(name, "a"), slow)
        registrar.restored()
    throughout(TTL + 1.5, lambda: recorder.steps == [])


@pytest.mark.parametrize("owned", [True, False])
def test_the_later_process_wins_although_the_clock_has_stepped_back(
    registry, connect, name, monkeypatch, owned
):
    def life(port):
        client = connect(registry, ttl=30)
        subject = client.registrar(name) if owned else client
        for id in ["a", "leftover"][: 1 + (owned and port == 80)]:
            subject.register(Instance(name, "127.0.0.1", port, id=id)).wait_ready()
        return client, subject

    crash(life(80)[0])
    wall_clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: wall_clock() - 3600 * 10**9)
    _, subject = life(81)
    if owned:
        subject.restored()
    reaches(
        connect(registry).watch_service(name), {"a": Instance(name, "127.0.0.1", 81, id="a")}, 3
    )
