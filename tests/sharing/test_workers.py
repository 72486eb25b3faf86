"""No worker, whatever it does or suffers, harms the relay or another worker."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from discovery import State, relay
from tests.support.sharing import Worker, goes
from tests.support.waiting import TTL, Recorder, eventually, reaches, throughout
from tests.support.webservers import WebServer, gunicorn

FORKS = """
import os, sys, time, discovery
client = discovery.Client(sys.argv[1], share=sys.argv[2])
watcher, (gate, opener) = client.watch_prefix("k"), os.pipe()
for _ in range(64):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        while not (watcher.status.shared and watcher.status.state.value == "live"):
            time.sleep(0.1)
        os._exit(0)
os.close(opener)
sys.exit(any(os.wait()[1] for _ in range(64)))
"""


def test_64_workers_that_start_at_once_make_one_relay(real, host):
    subprocess.run([sys.executable, "-c", FORKS, real.url, host.folder], check=True, timeout=60)
    assert len(host.started) == 1


def test_a_frozen_worker_delays_nobody_and_costs_no_memory(real, keep, host, share, name):
    frozen = Worker(keep, real.url, host.folder, name)
    eventually(frozen.is_shared)
    watcher, process = share(real).watch_prefix(name), host.relay

    def write(rounds):
        for round in rounds:
            real.put(name, value := b"%06d" % round * 20_000)
            reaches(watcher, {name: value}, within=TTL)

    write(range(60))
    frozen.process.send_signal(signal.SIGSTOP)
    before = process.memory_info().rss
    write(range(60, 360))  # 36 MB
    assert process.memory_info().rss - before < 12 * 2**20
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: frozen.ask(f"watcher.snapshot()[{name!r}][:6]") == "b'000359'")
    eventually(frozen.is_shared)
    assert host.relay == process and watcher.status.resyncs == 0


def test_a_worker_that_is_a_little_behind_hears_every_change(etcd, share, name, gate):
    recorder = Recorder(watcher := share(etcd).watch_prefix(name))
    watcher.subscribe(lambda change: change.added and gate.wait())
    other = share(etcd).watch_prefix(name)
    values = [b"%04d" % n * 2000 for n in range(40)]  # more than a socket holds
    for value in values:
        etcd.put(name, value)
    reaches(other, {name: values[-1]})
    gate.set()
    reaches(watcher, {name: values[-1]})
    eventually(lambda: [change.snapshot[name] for change in recorder.changes[1:]] == values)


def test_the_relay_has_nothing_of_the_worker_that_started_it(etcd, keep, host, share, name):
    before = (
        "import os, signal, socket; listening = socket.create_server(('127.0.0.1', 0));"
        " listening.set_inheritable(True); signal.signal(signal.SIGTERM, signal.SIG_IGN);"
        " signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"
    )
    worker = Worker(keep, etcd.url, host.folder, name, before=before, start_new_session=True)
    eventually(worker.is_shared)
    goes(watcher := share(etcd).watch_prefix(name), "shared")
    process, port = host.relay, int(worker.ask("listening.getsockname()[1]"))
    assert psutil.Process(worker.process.pid).children() == []
    assert port not in [each.laddr.port for each in process.net_connections()]
    held = {os.readlink(f"/proc/{process.pid}/fd/{n}") for n in range(3)}
    assert held == {os.devnull, str(next(host.folder.glob("*.log")))}
    os.killpg(worker.process.pid, signal.SIGINT)
    worker.process.wait(10)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        process.send_signal(number)
    throughout(1, lambda: watcher.status.shared and watcher.status.last_error is None)
    process.terminate()
    eventually(lambda: len(host.started) == 2)


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_one_relay_lasts_through_all_that_gunicorn_does(real, keep, host, options):
    command = gunicorn("flask", "--max-requests=5", *options)
    server = WebServer(keep, command, real.url, share=host.folder).wait_healthy()

    def workers_share(master):
        (found,) = relay.statuses(host.folder)
        pids = {worker.pid for worker in server.children(of=master)}
        return len(pids) == 2 and pids <= set(found.workers)

    def replaced(by):
        first = set(server.children())
        by()
        eventually(lambda: not first & set(server.children()) and workers_share(server.master))

    def recycle():
        first = set(server.children())
        eventually(lambda: server.get("/health") and not first & set(server.children()))

    replaced(recycle)
    replaced(lambda: [worker.kill() for worker in server.children()])
    replaced(lambda: server.master.send_signal(signal.SIGHUP))
    workers = set(server.children())
    server.master.send_signal(signal.SIGUSR2)
    (new,) = eventually(lambda: set(server.children()) - workers)
    eventually(lambda: workers_share(new))
    server.master.terminate()
    server.process.wait(30)
    assert workers_share(new) and len(host.started) == 1
    assert "Traceback" not in server.log + host.log


FORKING = """
import sys
if sys.argv[4] == "gevent":
    from gevent import monkey; monkey.patch_all()
import ctypes, os, signal, discovery
from waiting import eventually, reaches, throughout

url, folder, name, how = sys.argv[1:]
watcher = discovery.Client(url, share=folder, ttl=3).watch_prefix(name)
watcher.wait_ready(30)
heard = []
watcher.subscribe(heard.append)
fork = os.fork if how == "gevent" else ctypes.PyDLL(None).fork  # as uWSGI does: no hooks
eventually(lambda: heard)
throughout(0.2, lambda: watcher.status.shared)
child = fork()
signal.alarm(40)
print("ready", flush=True)
reaches(watcher, {name: b"19"}, within=30)
throughout(3.5, lambda: watcher.status.last_error is None and watcher.status.shared)
assert "grpc" not in sys.modules
if child:
    assert watcher.status.resyncs == 0 and os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("how", ["gevent", "no hooks"])
def test_a_parent_may_watch_before_it_forks(etcd, host, name, how):
    command = [sys.executable, "-W", "ignore", "-c", FORKING, etcd.url, host.folder, name, how]
    support = Path(__file__).parent.parent / "support"
    with subprocess.Popen(command, cwd=support, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"ready")
        for round in range(20):
            etcd.put(name, b"%d" % round)
        assert process.wait(50) == 0


def test_many_watches_stay_live(real, share, name):
    client = share(real)
    watchers = [client.watch_prefix(f"{name}/{n}/") for n in range(60)]
    eventually(lambda: all([watcher.status.state is State.LIVE for watcher in watchers]))  # noqa: C419
    throughout(TTL * 1.2, lambda: all(w.status.state is State.LIVE for w in watchers))
    assert all(watcher.status.shared for watcher in watchers)
