"""`cache_dir=`: a worker that boots during an outage serves the last snapshot."""

import errno
import hashlib
import json
import os
import stat
import subprocess
import sys
import threading
import time

import pytest

from discovery import AccessDenied, Instance, NotReady, Refused, StaleSnapshot, State
from discovery._watch.cachefile import CacheFile
from discovery.backend import Prefix, Service
from testbed.cable import Cable
from tests.support.waiting import TTL, Recorder, eventually, reaches, repeating, throughout


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def saved(memory, connect, folder):
    """The file of the prefix k/ in a registry that is now down."""
    memory.put("k/a", b"\xff")
    with connect(memory, cache_dir=folder) as client:
        client.watch_prefix("k/").wait_ready()
    memory.stop()
    return eventually(lambda: next(folder.glob("*.snapshot"), None))


def rewrite_header(path, **fields):
    header, body = path.read_bytes().split(b"\n", 1)
    path.write_bytes(json.dumps({**json.loads(header), **fields}).encode() + b"\n" + body)


@pytest.mark.parametrize("outage", ["cut", "swallow"])
def test_a_boot_during_an_outage_serves_it_as_stale(real, keep, connect, name, folder, outage):
    cable, instance = keep(Cable(real.kind, real.server)), Instance(name, "a", 80, meta={"k": "é"})
    connect(real).register(instance).wait_ready()
    with connect(cable, cache_dir=folder) as first:
        first.watch_service(name).wait_ready()
        synced_at = time.monotonic()
    getattr(cable, outage)()
    real.add_instance(name, name)

    watcher = connect(cable, cache_dir=folder, ttl=20, ready_timeout=3).watch_service(name)
    assert watcher.select() == instance
    recorder = Recorder(watcher)
    assert watcher.status.state is State.STALE
    assert watcher.status.age == pytest.approx(time.monotonic() - synced_at, abs=0.5)
    cable.mend()
    cable.drop_connections()
    reaches(watcher, {"a:80", name})
    eventually(lambda: recorder.steps)
    assert [(len(added), removed) for added, _, removed in recorder.steps] == [(1, {})]


def test_a_healthy_boot_never_serves_it(saved, memory, connect, folder):
    memory.start()
    memory.put("k/a", b"new")
    recorder = Recorder(connect(memory, cache_dir=folder).watch_prefix("k/"))
    throughout(1.2, lambda: [dict(c.snapshot) for c in recorder.changes] == [{"k/a": b"new"}])


def test_its_age_is_true_and_is_not_reset_by_serving_it(saved, memory, connect, folder):
    rewrite_header(saved, proven_at=time.time() - 3600)
    for _ in range(2):
        with connect(memory, cache_dir=folder) as client:
            watcher = client.watch_prefix("k/")
            assert dict(watcher.snapshot()) == {"k/a": b"\xff"}
            assert 3600 <= watcher.status.age < 3610
            with pytest.raises(StaleSnapshot):
                watcher.snapshot(max_age=60)


def test_a_quiet_watch_keeps_it_fresh_and_a_change_reaches_it(memory, connect, folder):
    client = connect(memory, cache_dir=folder)
    client.watch_prefix("k/").wait_ready()
    file = CacheFile(folder, client.backend.identity(), Prefix("k/"))
    eventually(file.path.exists)
    throughout(TTL * 1.2, lambda: time.time() - file.header().proven_at < TTL)
    memory.put("k/a", b"1")
    eventually(lambda: dict(file.load()[0]) == {"k/a": b"1"}, within=TTL)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"k/a", b"k/b")),
    "binary": lambda path: path.write_bytes(b"\xff\xfe\x00" * 5000),
    "too old": lambda path: rewrite_header(path, proven_at=time.time() - 86401),
    "from the future": lambda path: rewrite_header(path, proven_at=time.time() + 3600),
    "no number": lambda path: rewrite_header(path, proven_at=float("nan")),
    "a later format": lambda path: rewrite_header(path, v=2),
    "writable by others": lambda path: path.chmod(0o666),
    "a link": lambda path: path.symlink_to(path.rename(path.with_name("elsewhere"))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_trusted_is_a_warning(saved, memory, connect, folder, caplog, damage):
    DAMAGE[damage](saved)
    watcher = connect(memory, cache_dir=folder, ready_timeout=0.3).watch_prefix("k/")
    with pytest.raises(NotReady):
        watcher.snapshot()
    eventually(lambda: caplog.text.count("not using the cache file") == 1)


def test_it_is_private_and_keyed_by_cluster_and_target(saved, connect, folder):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, saved)] == [0o700, 0o600]

    def path(url, target=Service("../../a")):  # noqa: B008
        return CacheFile(folder, connect(url).backend.identity(), target).path

    assert path("etcd://a,b") == path("etcd://user:secret@b,a:2379?ttl=5")
    assert path("etcd://a").parent == folder
    others = [path(url) for url in ("etcd://a", "etcd://b", "etcd://a?root=/x", "consul://a:2379")]
    others += [path("etcd://a", target) for target in (Prefix("../../a"), Service("../../A"))]
    assert len(set(others)) == len(others)


def test_a_full_disk_is_one_warning_and_keeps_the_old_file(
    saved, memory, connect, folder, caplog, monkeypatch
):
    attempts = []

    def full(descriptor):
        attempts.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    memory.start()
    memory.put("k/a", b"new")
    with connect(memory, cache_dir=folder, ttl=1) as client:
        reaches(client.watch_prefix("k/"), {"k/a": b"new"})
        eventually(lambda: len(attempts) >= 3)
    assert caplog.text.count("No space left") == 1
    eventually(lambda: list(folder.iterdir()) == [saved])
    assert saved.read_bytes() == before


def test_a_disk_that_hangs_holds_up_nothing(memory, connect, folder, monkeypatch, gate):
    stuck = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (stuck.set(), gate.wait()))
    watcher = connect(memory, cache_dir=folder, ttl=1).watch_prefix("k/")
    watcher.wait_ready()
    assert stuck.wait(TTL)
    memory.put("k/a", b"1")
    reaches(watcher, {"k/a": b"1"})
    throughout(1.5, lambda: watcher.status.state is State.LIVE)


def test_many_writers_never_leave_a_broken_file(memory, connect, folder):
    clients = [connect(memory, cache_dir=folder, ttl=0.4) for _ in range(8)]
    for client in clients:
        client.watch_prefix("k/").wait_ready()
    file, seen = CacheFile(folder, clients[0].backend.identity(), Prefix("k/")), set()
    eventually(file.path.exists)
    with repeating(lambda n: memory.put("k/a", b"%d" % n * 10_000), pause=0.01):
        throughout(2, lambda: seen.add(file.load()[0].revision) is None)
    assert len(seen) > 5


def test_format_version_1_opens(connect, folder):
    """These bytes and this name were written by version 1. Every later release must read them."""
    body = (
        b'{"a:80":{"draining":false,"host":"a","id":"a:80","meta":{"k":"v"},"name":"api",'
        b'"port":80,"tags":["t"],"weight":2}}'
    )
    key = "9ddff6207636e6b6cfc02473b01bcd19"
    header = {"v": 1, "key": key, "revision": 7, "proven_at": 1.5e9}
    header["sha256"] = hashlib.sha256(body).hexdigest()
    folder.mkdir()
    (path := folder / f"{key}.v1.snapshot").write_bytes(json.dumps(header).encode() + b"\n" + body)
    path.chmod(0o600)
    file = CacheFile(folder, connect("etcd://a,b?root=/x").backend.identity(), Service("api"))
    snapshot, proven_at = file.load()
    assert dict(snapshot) == {
        "a:80": Instance("api", "a", 80, tags=["t"], meta={"k": "v"}, weight=2)
    }
    assert (snapshot.revision, proven_at, file.encode(snapshot)) == (7, 1.5e9, body)


@pytest.mark.parametrize("error", [AccessDenied, Refused])
def test_a_first_read_that_is_turned_down_waits_for_a_slow_disk(
    memory, connect, saved, folder, monkeypatch, error
):
    def turn_down(*arguments):
        raise error("no")

    def slowly(file, load=CacheFile.load):
        time.sleep(0.3)
        return load(file)

    monkeypatch.setattr(CacheFile, "load", slowly)
    client = connect(memory, cache_dir=folder)
    monkeypatch.setattr(client.backend, "connect", turn_down)
    watcher = client.watch_prefix("k/")
    assert watcher.snapshot() == {"k/a": b"\xff"}
    assert (watcher.status.state, type(watcher.status.last_error)) == (State.STALE, error)


JOB = """
import os, sys, time, discovery
url, folder, name, ending = sys.argv[1:]
if ending == "a slow disk":
    os.fsync = lambda descriptor: time.sleep(0.5)
client = discovery.Client(url, cache_dir=folder)
watcher = client.watch_prefix(name)
watcher.wait_ready()
if ending == "os._exit":
    time.sleep(0.5)
    os._exit(0)
client.put(name, ending)
while watcher.snapshot()[name] != ending.encode():
    time.sleep(0.001)
if ending == "a slow disk":
    client.close()
elif ending == "an exception":
    raise KeyError
"""


@pytest.mark.parametrize("ending", ["no close", "an exception", "a slow disk", "os._exit"])
def test_a_short_job_leaves_its_last_snapshot_however_it_ends(
    consul, keep, connect, name, folder, ending
):
    consul.put(name, b"os._exit")
    cable = keep(Cable("consul", consul.server))
    command = [sys.executable, "-c", JOB, cable.url, folder, name, ending]
    assert subprocess.run(command, timeout=60).returncode == (ending == "an exception")
    cable.cut()
    assert connect(cable, cache_dir=folder).watch_prefix(name).snapshot()[name] == ending.encode()


EXITING = """
import os, shutil, sys, time, discovery
folder, ending = sys.argv[1:]
client = discovery.Client("memory://", cache_dir=folder)
if ending == "the disk hangs":
    os.fsync = lambda descriptor: time.sleep(600)
client.watch_prefix("k").wait_ready()
if ending == "the folder is removed":
    client.close()
    while discovery._watch.cache._in_use.get() and time.process_time() < 5:
        pass
    shutil.rmtree(folder)
"""


@pytest.mark.parametrize("ending", ["the folder is removed", "the disk hangs"])
def test_an_exit_writes_nothing_for_a_closed_client_and_does_not_hang(folder, ending):
    subprocess.run([sys.executable, "-c", EXITING, folder, ending], check=True, timeout=30)
    assert not list(folder.glob("*.snapshot"))
