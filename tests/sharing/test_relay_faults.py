"""Whatever becomes of the relay, a worker is right or says that it is not."""

import errno
import logging
import os
import shutil
import signal
import sys
import time

import pytest

from discovery import State
from discovery._helpers import launcher
from testbed.cable import Cable
from testbed.etcd import Etcd
from tests.support.sharing import Worker, goes
from tests.support.shortages import no_descriptors, no_threads
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, Recorder, eventually, reaches, throughout


@pytest.fixture
def no_free_process(monkeypatch):
    def refuse(*args, **kwargs):
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    return lambda: monkeypatch.setattr(os, "posix_spawn", refuse)


def test_a_killed_relay_is_replaced_and_listeners_hear_only_the_difference(real, share, host, name):
    real.transact({f"{name}/a": b"1", f"{name}/b": b"1"})
    clients = [share(real), share(real)]
    recorders = [Recorder(client.watch_prefix(name)) for client in clients]
    members = Recorder(clients[0].watch_members())
    host.relay.suspend()
    real.put(f"{name}/a", b"2")
    host.kill()
    for client, recorder in zip(clients, recorders, strict=True):
        recorder.heard([({}, {f"{name}/a": b"2"}, {})])
        goes(client.watch_prefix(name), "shared")
    goes(clients[0].watch_members(), "shared")
    assert len(host.started) == 2 and members.steps == []


@pytest.mark.parametrize("fault", ["frozen", "killed for good"])
def test_workers_go_direct_and_return(
    real, keep, share, host, name, fault, no_free_process, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    cable = keep(Cable(real.kind, real.server))
    client = share(cable)
    recorder, members = Recorder(watcher := client.watch_prefix(name)), client.watch_members()
    goes(members, "shared")
    relay = host.relay
    no_free_process()
    relay.suspend() if fault == "frozen" else relay.kill()
    real.put(name, b"1")
    eventually(lambda: name in watcher.snapshot() or watcher.status.state is State.STALE, TTL)
    reaches(watcher, {name: b"1"}, within=TTL)
    goes(members, "direct", within=TTL)
    throughout(TTL, lambda: watcher.status.last_error is None and not watcher.status.shared)
    assert client.session.status.state is State.LIVE
    real.put(name, b"2")
    reaches(watcher, {name: b"2"})

    monkeypatch.undo()
    if fault == "frozen":
        relay.resume()  # it still holds the empty prefix, which must not come back
    goes(watcher, "shared")
    goes(members, "shared")
    real.put(name, b"3")
    recorder.heard([({name: b"1"}, {}, {}), ({}, {name: b"2"}, {}), ({}, {name: b"3"}, {})])
    ours = type(relay)()
    eventually(lambda: all(c.raddr[1:] != (cable.port,) for c in ours.net_connections()), 2 * TTL)
    assert caplog.text.count("watching the registry directly") == 1
    assert client.session.status.state is State.LIVE


def test_a_relay_that_is_behind_does_not_take_a_worker_back_in_time(etcd, keep, share, host, name):
    cable = keep(Cable("etcd", etcd.server))
    recorder = Recorder(watcher := share(cable).watch_prefix(name))
    other = share(cable).watch_prefix(name)
    other.wait_ready()
    (relay := host.relay).suspend()
    cable.swallow()  # the relay's connection stays silent
    cable.mend()
    etcd.put(name, b"1")
    reaches(watcher, {name: b"1"})
    cable.cut()
    relay.resume()
    eventually(lambda: watcher.status.shared)
    throughout(1, lambda: name in watcher.snapshot())
    cable.mend()
    goes(watcher, "shared")
    assert recorder.steps == [({name: b"1"}, {}, {})]


@pytest.mark.parametrize("obstacle", ["directory", "process", "crash", "hang"])
def test_a_relay_that_cannot_start(
    real, connect, host, name, obstacle, no_free_process, monkeypatch, caplog, tmp_path
):
    host.folder /= "run"
    if obstacle == "directory":
        host.folder.touch()  # a mode would not stop root
    elif obstacle == "process":
        no_free_process()
    else:
        (python := tmp_path / "python").write_text(
            "#!/bin/sh\n" + ("echo broken; exit 1" if obstacle == "crash" else "exec sleep 30")
        )
        python.chmod(0o700)
        monkeypatch.setattr(launcher, "_python", lambda: str(python))
        monkeypatch.setattr("discovery._sharing.link.START_TIMEOUT", TTL + 1)
    real.put(name, b"1")
    watcher = connect(real, share=host.folder).watch_prefix(name)
    assert watcher.snapshot() == {name: b"1"} and not watcher.status.shared
    (warning,) = eventually(lambda: [line for line in caplog.messages if "directly" in line])
    if obstacle == "crash":
        assert ".log" in warning and "broken" in host.log
    monkeypatch.undo()
    if obstacle == "directory":
        host.folder.unlink()
    goes(watcher, "shared")
    assert sys.executable in host.relay.cmdline()
    assert [c for c in type(host.relay)().children() if c.name() in ("sleep", "python")] == []


def test_a_relay_whose_directory_is_cleaned_away_makes_room(etcd, share, host, name):
    recorder, old = Recorder(watcher := share(etcd).watch_prefix(name)), host.relay
    shutil.rmtree(host.folder)
    eventually(lambda: host.started)
    goes(watcher, "shared")
    assert host.relay != old and recorder.steps == []
    eventually(lambda: not old.is_running() or old.status() == "zombie")


def test_a_relay_that_keeps_dying_does_not_keep_workers_waiting(etcd, share, host, name):
    watcher = share(etcd).watch_prefix(name)
    watcher.wait_ready()
    for round in range(4):
        eventually(lambda: host.relays)
        host.kill()
        etcd.put(name, b"%d" % round)
        reaches(watcher, {name: b"%d" % round}, within=2 * TTL)
    goes(watcher, "shared")


@pytest.mark.parametrize("shortage", [no_threads, no_descriptors])
def test_a_worker_that_is_short_of_something_recovers(etcd, share, name, shortage):
    client = share(etcd)
    goes(running := client.watch_prefix(name), "shared")
    late, new = client.watch_prefix(f"{name}/"), share(etcd).watch_prefix(name)
    with shortage():
        eventually(lambda: late.status.last_error and new.status.last_error)
    for watcher in (running, late, new):
        goes(watcher, "shared")


def test_closing_is_prompt_beside_a_frozen_relay(etcd, share, host, name):
    (first := share(etcd)).watch_prefix(name).wait_ready()
    host.relay.suspend()
    second = share(etcd)
    assert second.watch_prefix(name).status.state is State.STARTING
    _ = first.watch_prefix("new").status
    started = time.monotonic()
    first.close()
    second.close()
    assert time.monotonic() - started < 2  # and no thread is left, as after every test


def test_a_new_relay_keeps_a_worker_with_its_registry(keep, share, host):
    first, second = keep(Etcd()), keep(Etcd())
    first.put("k", b"first")
    second.put("k", b"second")
    recorder = Recorder(
        watcher := share(first.url_of(first.server, second.server)).watch_prefix("k")
    )
    throughout(TTL / 2, lambda: watcher.snapshot() == {"k": b"first"})
    first.stop()
    host.kill()
    eventually(lambda: len(host.started) == 2 and watcher.status.state is State.STALE)
    throughout(TTL, lambda: recorder.steps == [])


def test_a_relay_that_is_full_keeps_the_workers_that_it_has(etcd, keep, host, share, caplog):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))"
    worker = Worker(keep, etcd.url, host.folder, "k", before=limit)
    eventually(worker.is_shared)
    fitting, surplus = (
        [c.watch_prefix(f"k{n}") for n in range(35)] for c in (share(etcd), share(etcd))
    )
    for watcher in fitting:
        goes(watcher, "shared")
    eventually(lambda: [watcher.status for watcher in surplus] and "is full" in caplog.text)
    for watcher in surplus:
        goes(watcher, "direct")
    throughout(TTL, lambda: all(w.status.shared and not w.status.resyncs for w in fitting))
    assert len(host.started) == 1


def test_the_disk_cache_is_not_replaced_by_an_older_relay(
    etcd, keep, share, connect, name, tmp_path
):
    cable = keep(Cable("etcd", etcd.server))
    etcd.put(name, b"old")
    goes(share(cable).watch_prefix(name), "shared")
    cable.swallow()  # the relay's connection stays silent
    cable.mend()
    etcd.put(name, b"new")
    with connect(cable, cache_dir=tmp_path) as direct:
        direct.watch_prefix(name).wait_ready()
        cable.upstream = ("127.0.0.1", reserve_port(keep))
    watcher, heard = share(cable, cache_dir=tmp_path).watch_prefix(name), []
    store, build = watcher._watch.get().store, watcher._watch.get().store._build

    def after_the_cache(*arguments):
        watcher._watch.get()._cache.restore_soon()
        eventually(lambda: store.snapshot)
        return build(*arguments)

    store._build = after_the_cache
    watcher.subscribe(lambda change: heard.append(change.snapshot[name]))
    eventually(lambda: heard)
    throughout(1, lambda: heard == [b"new"])


def test_a_deploy_may_remove_or_replace_the_working_directory(
    consul, share, host, tmp_path, monkeypatch
):
    def deploy(token):
        shutil.rmtree(release, ignore_errors=True)
        release.mkdir()
        (release / "token").write_text(token)
        monkeypatch.chdir(release)

    release = tmp_path / "release"
    deploy("first")
    homeless = share(consul)
    goes(share(consul, token_file="token").watch_prefix("k"), "shared")
    deploy("second")
    goes(share(consul, token_file="token", ttl=TTL + 1).watch_prefix("k"), "shared")
    shutil.rmtree(release)
    goes(homeless.watch_prefix("k"), "shared")


def test_a_child_that_is_forked_during_a_start_does_not_keep_the_lock(etcd, keep, host, share):
    worker = Worker(
        keep, etcd.url, host.folder, "k", before="import os, time", start_new_session=True
    )
    worker.ask("(starter := client._runtime.get()._relay._starter)")
    assert worker.ask("(lock := starter.lock(starter.address.socket())).__enter__()") == "True"
    child = int(worker.ask("os.fork() or (os.close(1), time.sleep(30), os._exit(0))"))
    try:
        worker.process.kill()
        goes(share(etcd).watch_prefix("k"), "shared", within=10)
    finally:
        os.kill(child, signal.SIGKILL)
