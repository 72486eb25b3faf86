"""A registration keeps itself true, on every backend."""

import signal
import subprocess
import sys
import threading

import attrs
import pytest

from discovery import Closed, ConfigError, Instance, NoInstances, NotReady
from discovery import RegistrationState as Is
from testbed.cable import Cable
from tests.support.commands import prints, running
from tests.support.waiting import TTL, Recorder, becomes, crash, eventually, reaches, throughout


@pytest.fixture
def web(name):
    return Instance(name, "127.0.0.1", 80, id="a")


@pytest.mark.parametrize("fault", ["expired session", "outside delete"])
def test_it_returns_within_ttl(registry, connect, web, fault):
    client = connect(registry)
    client.register(web).wait_ready()
    before = registry.version(web.name)
    if fault == "expired session":
        session = eventually(lambda: client.session.status.id)
        registry.expire_session(session)
        if registry.kind == "consul":  # where records do not hang on it
            throughout(TTL / 2, lambda: registry.version(web.name) == before)
            return
    else:
        registry.remove_registered(web.name, "a")
    eventually(lambda: registry.version(web.name) not in ([], before), within=TTL)
    reaches(connect(registry).watch_service(web.name), {"a": web}, within=TTL / 3)


@pytest.mark.parametrize("fault", ["restart", "wipe"])
def test_it_outlives_the_registry(own_registry, connect, web, fault):
    registration = connect(own_registry).register(web)
    registration.wait_ready()
    own_registry.stop()
    becomes(registration, Is.PENDING, within=TTL)
    assert registration.status.last_error
    if fault == "wipe":
        own_registry.wipe()
    own_registry.start()
    registration.wait_ready(TTL)
    assert dict(connect(own_registry).watch_service(web.name).snapshot()) == {"a": web}


def test_registering_while_the_registry_is_down_does_not_raise(own_registry, connect, web):
    own_registry.stop()
    registration = connect(own_registry).register(web)
    with pytest.raises(NotReady, match=r"is not visible: .*(down|refused)"):
        registration.wait_ready(0.5)
    assert registration.status.state is Is.PENDING
    own_registry.start()
    registration.wait_ready(TTL)


def test_a_close_during_an_outage_is_carried_out_afterwards(real, keep, connect, web):
    cable = keep(Cable(real.kind, real.server))
    registration = connect(cable, ttl=8).register(web)
    registration.wait_ready()
    cable.cut()
    registration.close()
    cable.mend()
    reaches(connect(real).watch_service(web.name), {}, within=4)


@pytest.mark.parametrize("end", ["kill -9", "exit"])
def test_it_goes_with_its_process(real, keep, connect, web, end):
    code = f"""
import discovery, sys
client = discovery.Client({real.url!r}, ttl={TTL})
client.register(discovery.Instance({web.name!r}, "127.0.0.1", 80, id="a")).wait_ready()
print("ready", flush=True)
sys.stdin.read()
"""
    process = keep(running([sys.executable, "-c", code], stdin=subprocess.PIPE))
    prints(process, "ready")
    watcher = connect(real).watch_service(web.name)
    reaches(watcher, {"a"})
    process.send_signal(signal.SIGKILL) if end == "kill -9" else process.stdin.close()
    process.wait(10)
    reaches(watcher, {}, within=TTL + 1 if end == "kill -9" else TTL / 6)


def test_heartbeats_and_registering_again_write_nothing(registry, connect, web):
    client = connect(registry)
    first = client.register(web)
    first.wait_ready()
    version, recorder = registry.version(web.name), Recorder(client.watch_service(web.name))

    def quiet():
        client.register(attrs.evolve(web))
        return registry.version(web.name) == version and first.status.state is Is.VISIBLE

    throughout(TTL * 1.2, quiet)
    assert recorder.steps == []


def test_five_hundred_instances_need_no_thread_each(own_registry, connect, name, monkeypatch):
    before, client = threading.active_count(), connect(own_registry, ttl=10)
    registrations = [
        client.register(Instance(name, "127.0.0.1", port), check=lambda: True)
        for port in range(1000, 1500)
    ]
    for registration in registrations:
        registration.wait_ready(60)
    watcher = client.watch_service(name)
    recorder, counts = Recorder(watcher), []
    throughout(
        11, lambda: counts.append(threading.active_count()) or len(watcher.snapshot()) == 500
    )
    assert sorted(counts)[len(counts) // 2] - before <= 1 + 5
    assert recorder.steps == []
    # How many fit into a close's second is a matter of speed. This is too short for any to expire.
    monkeypatch.setattr("discovery._registration.manager.CLOSE_TIMEOUT", 4)
    monkeypatch.setattr("discovery._threads.closing.MAX_WAIT", 5)
    client.close()
    assert len(connect(own_registry).watch_service(name).snapshot()) == 0


def test_update_and_drain_change_it_in_place(registry, connect, web):
    registration = connect(registry).register(web)
    registration.wait_ready()
    watcher = connect(registry).watch_service(web.name)
    recorder = Recorder(watcher)

    registration.update(tags=["v2"], meta={"zone": "b"}, weight=5)
    updated = attrs.evolve(web, tags=["v2"], meta={"zone": "b"}, weight=5)
    registration.wait_ready()
    assert dict(connect(registry).watch_service(web.name).snapshot()) == {"a": updated}
    reaches(watcher, {"a": updated})

    registration.drain()
    registration.wait_ready()
    reaches(watcher, {"a": attrs.evolve(updated, draining=True)})
    with pytest.raises(NoInstances, match="draining"):
        watcher.select()

    registration.update(draining=False, tags=[])
    reaches(watcher, {"a": attrs.evolve(updated, tags=[])})
    assert all(not added and not removed for added, _, removed in recorder.steps)


def test_a_bad_update_changes_nothing(memory, connect, web):
    registration = connect(memory).register(web)
    registration.wait_ready()
    with pytest.raises(ConfigError, match="weight"):
        registration.update(tags=["v2"], weight=-1)
    assert registration.status.state is Is.VISIBLE
    registration.close()
    with pytest.raises(Closed):
        registration.drain()


def test_a_stale_handle_does_not_close_its_successor(registry, connect, web):
    client = connect(registry)
    first = client.register(web)
    first.close()
    second = client.register(web)
    second.wait_ready()
    first.close()
    assert (first.status.state, second.status.state) == (Is.CLOSED, Is.VISIBLE)
    assert dict(client.watch_service(web.name).snapshot()) == {"a": web}


@pytest.mark.parametrize("leaves", [lambda client: client.close(), crash], ids=["exit", "crash"])
def test_an_old_process_leaves_its_successors_record_alone(registry, connect, web, leaves):
    old = connect(registry)
    old_registration = old.register(web)
    old_registration.wait_ready()
    recorder = Recorder(connect(registry).watch_service(web.name))
    new = attrs.evolve(web, tags=["new"])
    connect(registry).register(new).wait_ready()
    becomes(old_registration, Is.SUPERSEDED, within=TTL)
    version = registry.version(web.name)
    throughout(TTL / 2, lambda: registry.version(web.name) == version)  # they do not fight
    leaves(old)
    throughout(TTL + 1, lambda: registry.version(web.name) == version)
    assert recorder.steps == [({}, {"a": new}, {})]


def test_an_old_process_that_has_not_noticed_its_successor_leaves_it_alone(registry, connect, web):
    old = connect(registry, ttl=60)
    old.register(web).wait_ready()
    connect(registry, ttl=60).register(web).wait_ready()
    old.close()
    assert dict(connect(registry).watch_service(web.name).snapshot()) == {"a": web}


def test_an_old_process_takes_over_again_after_a_rollback(registry, connect, web):
    old = connect(registry).register(web)
    old.wait_ready()
    with connect(registry).register(attrs.evolve(web, tags=["new"])):
        becomes(old, Is.SUPERSEDED)
    becomes(old, Is.VISIBLE, within=TTL)
    assert dict(connect(registry).watch_service(web.name).snapshot()) == {"a": web}


def test_a_write_never_replaces_a_record_that_it_has_not_seen(registry, connect, web):
    old = connect(registry, ttl=60)
    registration = old.register(web)
    registration.wait_ready()
    with old._runtime.get().registrations.reconciler.failover.use() as link:
        publish = link.connection.publish_many

    def overtaken(*arguments):  # between the old process's read and its write
        link.connection.publish_many = publish
        connect(registry, ttl=60).register(web).wait_ready()
        return publish(*arguments)

    link.connection.publish_many = overtaken
    registration.drain()
    registration.wait_ready()
    old.close()
    assert dict(connect(registry).watch_service(web.name).snapshot()) == {"a": web}


def test_a_closed_registration_does_not_supersede_its_own_successor(memory, connect, web):
    client = connect(memory)
    registrar, plain = client.registrar("owner"), client.register(web)
    plain.wait_ready()
    memory.stop()
    plain.close()
    owned = registrar.register(web)
    memory.start()
    becomes(owned, Is.VISIBLE, within=TTL)
