"""Starting while the registry is down, and closing while it is frozen."""

import gc
import logging
import subprocess
import sys
import threading
import time

import pytest

import discovery
from discovery import Closed, Instance, NotReady, State
from testbed.cable import Cable
from tests.support.waiting import TTL, becomes, eventually, reaches


def our_threads():
    return sorted(t.name for t in threading.enumerate() if t.name.startswith("discovery-"))


def test_importing_loads_no_backend_framework_or_cli():
    code = "import sys, threading, discovery; print(threading.active_count(), *sys.modules)"
    count, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert count == "1"
    heavy = {"click", "grpc", "consul", "requests", "httpx", "django", "flask", "pytest"}
    assert not (heavy | {"discovery_backends"}) & set(modules)


def test_nothing_starts_before_first_use(real, keep, connect):
    cable = keep(Cable(real.kind, real.server))
    client = connect(cable)
    watcher = client.watch_service("web")
    assert "starting" in repr(watcher) and real.kind in repr(client)
    assert (our_threads(), cable.accepted) == ([], 0)
    watcher.wait_ready()
    assert cable.accepted


def test_each_watch_has_one_thread_and_the_client_at_most_five(real, connect, name):
    before, client = threading.active_count(), connect(real)
    for n in range(10):
        client.watch_prefix(f"{name}/{n}").wait_ready()
    client.register(Instance(name, "127.0.0.1", 80)).wait_ready()
    assert sum("watch" in thread for thread in our_threads()) == 10
    assert threading.active_count() - before == len(our_threads()) <= 15


def test_a_registry_that_is_down_at_start(single, connect, caplog):
    single.add_instance("web", "a")
    single.kill()
    watcher = connect(single, ready_timeout=0.5).watch_service("web")
    with pytest.raises(NotReady, match=single.servers[0].address) as caught:
        watcher.snapshot()
    assert isinstance(caught.value.__cause__, discovery.Unavailable)
    assert "refused" in str(caught.value).lower()

    gc.collect()  # or a full collection of what earlier tests left might fall into the measurement
    wall, cpu = time.monotonic(), time.process_time()
    for _ in range(20):  # past ready_timeout, reads no longer wait
        with pytest.raises(NotReady):
            watcher.select()
    assert time.monotonic() - wall < 0.5
    with pytest.raises(NotReady):
        watcher.wait_ready(timeout=TTL)
    assert time.process_time() - cpu < 0.05 * (time.monotonic() - wall)
    assert watcher.status.state is State.STARTING
    assert len([r for r in caplog.records if r.levelno >= logging.WARNING]) == 1

    single.start()
    reaches(watcher, {"a"}, within=TTL)


@pytest.mark.parametrize("stage", ["following", "first read"])
def test_close_takes_under_a_second_with_a_frozen_server(single, connect, stage):
    client = connect(single, ttl=60)
    watchers = [client.watch_prefix(f"k{n}/") for n in range(10)]
    if stage == "following":
        client.register(Instance("web", "127.0.0.1", 80)).wait_ready()
        for watcher in watchers:
            watcher.wait_ready()
    single.server.freeze()
    client.register(Instance("web", "127.0.0.1", 81))
    assert all(watcher.status.state is not State.CLOSED for watcher in watchers)
    time.sleep(0.2)  # for the requests to get stuck
    for subject in (watchers[0], client):
        started = time.monotonic()
        subject.close()
        assert time.monotonic() - started < 1
    eventually(lambda: not our_threads(), within=1)


def test_close_wakes_those_who_wait(memory, connect):
    memory.stop()
    watcher, outcomes = connect(memory).watch_prefix("k/"), []

    def wait():
        with pytest.raises(Closed):
            watcher.wait_ready(timeout=None)
        outcomes.append("closed")

    threads = [
        threading.Thread(target=wait),
        threading.Thread(target=lambda: outcomes.append(list(watcher.changes()))),
    ]
    for thread in threads:
        thread.start()
    eventually(lambda: watcher.status.last_error)
    watcher.close()
    eventually(lambda: len(outcomes) == 2)
    assert "closed" in outcomes and [] in outcomes


def test_a_closed_watcher_refuses_reads_and_can_be_replaced(memory, connect):
    client = connect(memory)
    with client.watch_service("web") as first:
        assert client.watch_service("web") is first
        first.wait_ready()
    assert first.status.state is State.CLOSED
    for use in (first.snapshot, first.select, first.wait_ready, lambda: first.subscribe(print)):
        with pytest.raises(Closed):
            use()
    second = client.watch_service("web")
    first.close()
    assert client.watch_service("web") is second is not first
    becomes(second, State.LIVE)


def test_a_closed_client_refuses_everything_and_starts_nothing(memory, connect):
    client = connect(memory)
    unused = client.watch_prefix("k/")
    client.close()
    for use in (
        unused.snapshot,
        lambda: client.watch_service("web"),
        lambda: client.put("k", b""),
        lambda: client.register(Instance("web", "127.0.0.1", 80)),
    ):
        with pytest.raises(Closed):
            use()
    assert unused.status.state is client.session.status.state is State.CLOSED
    assert our_threads() == []


def test_closing_the_client_ends_its_session(etcd, connect):
    client = connect(etcd, ttl=60)
    session = eventually(lambda: client.session.status.id)
    client.close()
    with pytest.raises(Exception, match="lease not found"):
        etcd.expire_session(session)


def test_a_process_exits_cleanly_without_closing(real, name):
    code = f"import discovery; discovery.Client({real.url!r}).watch_prefix({name!r}).wait_ready()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=20)
    assert (result.returncode, result.stderr) == (0, b"")


def test_close_works_from_a_signal_handler_that_interrupts_a_read():
    code = """
import discovery, signal
client = discovery.Client("memory://")
watcher = client.watch_prefix("k/")
watcher.wait_ready()
signal.signal(signal.SIGUSR1, lambda *_: client.close())
with watcher._watch.get().store._changed:  # as inside .status
    signal.raise_signal(signal.SIGUSR1)
print(watcher.status.state)
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=10) == b"State.CLOSED\n"


SIGNAL_INSIDE = """
import signal, sys, time, traceback, discovery
url, name, call, function = sys.argv[1:]
client = discovery.Client(url, ttl=1)
watcher, registration = client.watch_prefix(name), client.register(discovery.Instance(name, "a", 1))
watcher.wait_ready(30), registration.wait_ready(30)
signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(1.1), client.close(), sys.exit(7)))
def interrupt(frame, event, argument):
    callers = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
    if event == "call" and set(function.split()) <= set(callers):
        sys.setprofile(None)
        signal.raise_signal(signal.SIGUSR1)
sockets = client._runtime.get().failover._current.connection._api.pool
call = compile(call, "call", "eval")
sys.setprofile(interrupt)
eval(call)
"""


@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("watcher.status", "state_of"),
        ("registration.update(weight=2)", "wake notify"),
        ("sockets.hold(), sockets.hold(), sockets.hold()", "__init__"),
    ],
)
def test_close_works_from_a_signal_handler_that_interrupts_a_lock(consul, name, call, function):
    command = [sys.executable, "-c", SIGNAL_INSIDE, consul.url, name, call, function]
    assert subprocess.run(command, timeout=20).returncode == 7
