"""The gunicorn hooks: one registration per master, through all that a master goes through."""

import os
import signal
import socket
import subprocess

import psutil
import pytest

from discovery import Instance
from discovery.contrib._binding import Wish
from testbed.cable import Cable
from tests.support.commands import prints, run
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, Recorder, eventually, reaches, throughout
from tests.support.webservers import EXAMPLES, WebServer, gunicorn

CONFIG = """
import os, time, discovery
from discovery.contrib.gunicorn import install
bind, workers, threads = "127.0.0.1:" + os.environ["PORT"], 2, 2
def when_ready(server):
    print("my own hook ran", flush=True)
{before}
web = discovery.Instance({name!r}, "127.0.0.1", os.environ["PORT"], id="a", tags={tags!r})
install(globals(), register=web, {options})
"""


@pytest.fixture
def configure(tmp_path, name):
    def write(before="", tags=(), options="drain=1"):
        path = tmp_path / "conf.py"
        path.write_text(CONFIG.format(name=name, before=before, tags=tags, options=options))
        return f"--config={path}"

    return write


@pytest.fixture
def start(keep, connect, name, configure):
    def start(registry, *options, **config):
        server = WebServer(keep, gunicorn("flask", configure(**config), *options), registry.url)
        watcher = connect(registry).watch_service(name)
        reaches(watcher, {"a"})
        return server, watcher

    return start


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_the_registration_lasts_through_recycling_and_hup(real, start, configure, name, options):
    server, watcher = start(real, "--max-requests=5", *options)
    recorder, version = Recorder(watcher), real.version(name)
    prints(server.process, "my own hook ran")
    assert server.master.num_threads() == 1
    first = set(server.children())
    eventually(lambda: server.get("/health") and not first & set(server.children()))

    first = set(server.children())
    server.master.send_signal(signal.SIGHUP)
    eventually(lambda: not first & set(server.children()))
    server.wait_healthy()
    assert (recorder.steps, real.version(name)) == ([], version)

    configure(tags=["v2"])
    server.master.send_signal(signal.SIGHUP)
    eventually(lambda: recorder.steps)
    throughout(1, lambda: [list(updated) for _, updated, _ in recorder.steps] == [["a"]])
    assert watcher.select().tags == ("v2",)
    assert (len(server.children(sidecars=True)), server.master.num_threads()) == (1, 1)


def test_it_waits_for_a_worker_that_has_booted(etcd, keep, connect, configure, name, tmp_path):
    go = tmp_path / "go"
    slow = f"def post_fork(server, worker):\n while not os.path.exists({str(go)!r}): time.sleep(.1)"
    server = WebServer(keep, gunicorn("flask", configure(before=slow)), etcd.url)
    prints(server.process, "Booting worker")
    watcher = connect(etcd).watch_service(name)
    throughout(2.5, lambda: not watcher.snapshot())
    go.touch()
    reaches(watcher, {"a"})


SLOW_ASGI = """
import asyncio, os
async def app(scope, receive, send):
    await receive()
    print("starting up", flush=True)
    while not os.path.exists(os.environ["GO"]):
        await asyncio.sleep(0.1)
    await send({"type": "lifespan.startup.complete"})
    await receive()
"""


def test_it_waits_for_an_asgi_apps_start_up(etcd, keep, connect, configure, name, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_ASGI)
    command = gunicorn("slow:app", configure(), "--worker-class=asgi", f"--pythonpath={tmp_path}")
    server = WebServer(keep, command, etcd.url, GO=str(tmp_path / "go"))
    prints(server.process, "starting up")
    watcher = connect(etcd).watch_service(name)
    throughout(3, lambda: not watcher.snapshot())
    (tmp_path / "go").touch()
    reaches(watcher, {"a"})


def test_a_check_gates_it_too(etcd, keep, connect, configure, name):
    config = configure(options='check="http://" + bind + "/no-such-page"')
    server = WebServer(keep, gunicorn("flask", config), etcd.url)
    prints(server.process, "answered 404")
    assert not connect(etcd).watch_service(name).snapshot()


def test_a_worker_starts_its_watches_before_any_request(etcd, keep, start):
    server, _ = start(etcd, "--preload")

    def is_watching(worker):
        return any(c.raddr and c.raddr.port == etcd.server.port for c in worker.net_connections())

    eventually(lambda: [is_watching(worker) for worker in server.children()] == [True, True])


def test_a_stop_withdraws_first_and_serves_through_the_drain(real, start):
    server, watcher = start(real, options="drain=2")
    (sidecar,) = server.children(sidecars=True)
    server.master.terminate()
    reaches(watcher, {}, within=1.5)
    # Not /health, which rightly says 503 in a worker that has yet to get its first snapshot.
    throughout(0.5, lambda: server.get("/no-such-page")[0] == 404)
    assert server.process.wait(15) == 0
    assert not sidecar.is_running()


def test_it_ends_when_the_master_is_killed(real, start):
    server, watcher = start(real, options="ttl=60")
    (sidecar,) = server.children(sidecars=True)
    server.master.kill()
    reaches(watcher, {}, within=2)
    eventually(lambda: not sidecar.is_running() or sidecar.status() == psutil.STATUS_ZOMBIE)


def test_a_killed_sidecar_is_replaced(etcd, start):
    server, watcher = start(etcd, options="ttl=6")
    recorder = Recorder(watcher)
    server.children(sidecars=True)[0].kill()
    throughout(7, lambda: recorder.steps == [])


@pytest.mark.parametrize("stopped", ["old", "new"], ids=["upgrade", "rollback"])
def test_usr2_leaves_no_gap_whichever_master_stays(real, start, name, stopped):
    server, watcher = start(real)
    recorder, workers, version = Recorder(watcher), set(server.children()), real.version(name)
    server.master.send_signal(signal.SIGUSR2)
    (new,) = eventually(lambda: set(server.children()) - workers)
    eventually(lambda: real.version(name) != version)
    leaving, staying = (server.master, new) if stopped == "old" else (new, server.master)
    (sidecar,) = server.children(sidecars=True, of=leaving)
    leaving.terminate()
    eventually(lambda: not sidecar.is_running() or sidecar.status() == psutil.STATUS_ZOMBIE)
    throughout(TTL + 0.5, lambda: recorder.steps == [])
    staying.terminate()
    reaches(watcher, {}, within=2)


def operate(registry, command, name):
    result = run(command, name, "a", f"--url={registry.url}")
    assert result.returncode == 0, result.stderr


def never_served(recorder):
    return all(each.draining for change in recorder.changes for each in change.snapshot.values())


def test_a_drain_lasts_through_a_reload_and_the_loss_of_the_sidecar(real, start, configure, name):
    server, watcher = start(real)
    operate(real, "drain", name)
    eventually(lambda: watcher.snapshot()["a"].draining)
    recorder = Recorder(watcher)
    configure(tags=["v2"])
    server.master.send_signal(signal.SIGHUP)
    eventually(lambda: watcher.snapshot()["a"].tags == ("v2",))

    (sidecar,) = server.children(sidecars=True)
    sidecar.suspend()
    real.remove_registered(name, "a")  # so that the next one finds no trace of the drain
    reaches(watcher, {})
    sidecar.kill()
    reaches(watcher, {"a"})
    assert never_served(recorder)

    operate(real, "undrain", name)
    configure(tags=["v3"])
    server.master.send_signal(signal.SIGHUP)
    reaches(watcher, {"a": Instance(name, "127.0.0.1", server.port, id="a", tags=["v3"])})


def test_a_drain_passes_between_the_masters_of_usr2_in_both_directions(real, start, name):
    server, watcher = start(real)
    operate(real, "drain", name)
    eventually(lambda: watcher.snapshot()["a"].draining)
    recorder, workers, version = Recorder(watcher), set(server.children()), real.version(name)
    server.master.send_signal(signal.SIGUSR2)
    (new,) = eventually(lambda: set(server.children()) - workers)
    eventually(lambda: real.version(name) != version)
    throughout(1, lambda: never_served(recorder))

    operate(real, "undrain", name)  # the new master has the record now
    operate(real, "drain", name)
    eventually(lambda: watcher.snapshot()["a"].draining)
    recorder, version = Recorder(watcher), real.version(name)
    new.kill()
    eventually(lambda: real.version(name) not in (version, []))
    throughout(1, lambda: never_served(recorder))


def test_each_install_registers_for_as_long_as_it_is_in_the_configuration(
    etcd, consul, keep, connect, name, tmp_path
):
    second = f"register={name!r}, url={consul.url!r})\ninstall(globals(), register='{name}-admin'"
    both = f"register={name!r})\ninstall(globals(), {second}"
    server = WebServer(keep, short(tmp_path, both), etcd.url)
    watchers = [connect(each).watch_service(name) for each in (etcd, consul)]
    watchers.append(connect(etcd).watch_service(f"{name}-admin"))

    def listed():
        return [len(watcher.snapshot()) for watcher in watchers]

    eventually(lambda: listed() == [1, 1, 1])
    recorder = Recorder(watchers[1])
    for options, expected in [(second, [0, 1, 1]), ("register=None", [0, 0, 0])]:
        assert recorder.steps == []
        short(tmp_path, options)
        server.master.send_signal(signal.SIGHUP)
        eventually(lambda expected=expected: listed() == expected)


def test_an_outage_fails_no_boot(real, keep, connect, configure, name):
    cable = keep(Cable(real.kind, real.server))
    cable.swallow()
    server = WebServer(keep, gunicorn("django", configure(), "--preload"), cable.url)
    eventually(lambda: server.get("/health")[0] == 503)
    workers = set(server.children())
    cable.mend()
    server.wait_healthy()
    reaches(connect(real).watch_service(name), {"a"})
    assert workers <= set(server.children()) and "Traceback" not in server.log


REAPED = "import signal\ndef when_ready(server): signal.signal(signal.SIGCHLD, signal.SIG_IGN)"


@pytest.mark.parametrize("before", ["", REAPED], ids=["plain", "exit statuses lost, as in 23"])
def test_a_bad_url_stops_the_start_with_its_cause(keep, configure, before):
    command = gunicorn("flask", configure(before, options="url='etdc://a'"))
    env = {**os.environ, "PORT": str(reserve_port(keep))}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "no backend handles etdc://" in result.stderr
    assert "Traceback" not in result.stderr


SHORT = """
import os, discovery
from discovery.contrib.gunicorn import install
port = int(os.environ["PORT"])
bind = {bind}
install(globals(), drain=0, {options})
"""


def short(tmp_path, options, bind='f"127.0.0.1:{port}"'):
    (tmp_path / "conf.py").write_text(SHORT.format(bind=bind, options=options))
    return gunicorn("flask", f"--config={tmp_path}/conf.py")


def test_a_name_is_enough_and_the_port_follows_the_bind(real, keep, connect, name, tmp_path):
    options = f"register={name!r}, ports={{'grpc': 9000}}, check='/%s'"
    binds = f"['unix:{tmp_path}/socket', f'127.0.0.1:{{port}}']"
    server = WebServer(keep, short(tmp_path, options % "missing", binds), real.url)
    prints(server.process, "answered 404")
    reaches(watcher := connect(real).watch_service(name), {})
    for port, bind in [(server.port, binds), (other := reserve_port(keep), f"'127.0.0.1:{other}'")]:
        short(tmp_path, options % "health", bind)
        server.master.send_signal(signal.SIGHUP)
        web = Instance(name, "127.0.0.1", port, ports={"grpc": 9000})
        reaches(watcher, {web.id: web})
    short(tmp_path, options % "health", f"'unix:{tmp_path}/socket'")
    server.master.send_signal(signal.SIGHUP)
    reaches(watcher, {})
    prints(server.process, "only to a unix socket")
    assert server.process.poll() is None


def test_the_port_is_known_although_only_the_workers_bind_it(etcd, keep, connect, name, tmp_path):
    command = short(tmp_path, f"register={name!r}, check='/health'", 'f"localhost:{port}"')
    server = WebServer(keep, [*command, "--reuse-port"], etcd.url)
    reaches(connect(etcd).watch_service(name), {f"127.0.0.1:{server.port}"})


def test_a_wildcard_bind_is_advertised_as_this_host():
    wish = Wish("web", {}, "/health")
    for binds, host, check in [
        ([("127.0.0.1", 9), ("0.0.0.0", 80)], "0.0.0.0", "127.0.0.1"),
        ([("::", 80)], "::", "[::1]"),
        ([("10.0.0.5", 80)], "10.0.0.5", "10.0.0.5"),
    ]:
        assert wish.instance(binds) == Instance("web", host, 80)
        assert wish.check_url(binds, tls=False) == f"http://{check}:80/health"


def test_a_unix_socket_bind_stops_the_start_with_its_cause(tmp_path):
    command = short(tmp_path, "register='web', url='memory://'", f"'unix:{tmp_path}/socket'")
    env = {**os.environ, "PORT": "1"}
    result = subprocess.run(
        command, cwd=EXAMPLES, env=env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1 and "only to a unix socket" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_that_is_not_bound_is_advertised_only_while_something_listens(
    etcd, keep, connect, name, tmp_path
):
    other = reserve_port(keep)
    instance = f"discovery.Instance({name!r}, '0.0.0.0', {other}, id='a')"
    options = f"register={instance}, check='/health', advertise='127.0.0.1'"
    server = WebServer(keep, short(tmp_path, options), etcd.url).wait_healthy()
    prints(server.process, "its check fails: ConnectionRefusedError")
    watcher = connect(etcd).watch_service(name)
    assert watcher.snapshot() == {}
    with socket.create_server(("127.0.0.1", other)):  # as a proxy in front would
        reaches(watcher, {"a": Instance(name, "127.0.0.1", other, id="a")})


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("email.py", "raise ImportError('this is the application')"),
        ("site/sitecustomize.py", "import atexit; atexit.register(print, 'a span')"),
    ],
)
def test_the_applications_files_and_prints_do_not_stop_the_registration(
    etcd, keep, connect, configure, name, tmp_path, monkeypatch, file, code
):
    (tmp_path / "site").mkdir()
    (tmp_path / file).write_text(code)
    (tmp_path / "plain.py").write_text("def app(environ, start): pass")
    command = gunicorn("plain:app", configure(), f"--chdir={tmp_path}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    WebServer(keep, command, etcd.url)
    reaches(connect(etcd).watch_service(name), {"a"})
