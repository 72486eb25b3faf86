"""A gunicorn server is listed for just as long as it can serve."""

import contextlib
import os
import signal
import socket

import pytest

from tests.support.waiting import Recorder, eventually, reaches, repeating, throughout
from tests.support.webservers import WebServer, gunicorn

CONFIG = """
import os
from discovery.contrib.gunicorn import install
bind = "127.0.0.1:" + os.environ["PORT"]
def post_request(worker, request):
    print("my own hook ran", flush=True)
install(globals(), register={name!r}, {options})
"""

APP = """
import os, time
def wsgi(environ, start):
    time.sleep(float(environ["QUERY_STRING"] or 0))
    how = os.path.exists(os.environ["SICK"]) and open(os.environ["SICK"]).read()
    is_check = environ["PATH_INFO"] == "/health"
    time.sleep({"slow": 2.5, "hung": 90}.get(how, 0) * is_check)
    is_sick = how == "hung" or (how and is_check)
    start("503 Sick" if is_sick else "200 OK", [("Content-Length", "0")])
    return []

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})
"""


@pytest.fixture
def start(etcd, keep, connect, name, tmp_path):
    def start(*flags, options="drain=2"):
        (tmp_path / "conf.py").write_text(CONFIG.format(name=name, options=options))
        (tmp_path / "served.py").write_text(APP)
        is_asgi = any("asgi" in flag or "uvicorn" in flag for flag in flags)
        app = "served:asgi" if is_asgi else "served:wsgi"
        command = gunicorn(app, f"--config={tmp_path}/conf.py", f"--pythonpath={tmp_path}", *flags)
        server = WebServer(keep, command, etcd.url, SICK=str(tmp_path / "sick"))
        reaches(watcher := connect(etcd).watch_service(name), {f"127.0.0.1:{server.port}"})
        return server, watcher

    return start


@pytest.mark.parametrize(
    "worker", ["sync", "gthread", "gevent", "asgi", "uvicorn.workers.UvicornWorker"]
)
def test_a_sigterm_for_every_process_as_systemd_sends_does_not_skip_the_drain(start, worker):
    server, watcher = start(f"--worker-class={worker}", options="drain=4")
    workers = server.children()
    for process in [*server.master.children(), server.master]:
        process.terminate()
    reaches(watcher, {})
    throughout(1.5, lambda: server.get()[0] == 200 and server.children() == workers)
    assert server.process.wait(20) == 0 and "Traceback" not in server.log


def test_nor_does_one_in_the_middle_of_an_upgrade(start):
    server, watcher = start("--threads=2", options="drain=4")
    server.master.send_signal(signal.SIGUSR2)
    eventually(lambda: server.log.count("is visible") == 2)
    os.killpg(server.master.pid, signal.SIGTERM)
    reaches(watcher, {})
    throughout(1, lambda: server.get()[0] == 200)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT])
def test_a_quick_stop_of_the_whole_group_still_withdraws_first(start, number):
    server, watcher = start("--threads=2")
    (sidecar,) = server.children(sidecars=True)
    sidecar.suspend()  # so that the withdrawal takes a while
    try:
        os.killpg(server.master.pid, number)
        throughout(0.5, lambda: server.get()[0] == 200)
    finally:
        sidecar.resume()
    reaches(watcher, {})
    assert server.process.wait(20) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_for_one_worker_replaces_only_that_one(start, number):
    server, watcher = start("--threads=2")
    recorder, (worker,) = Recorder(watcher), server.children()
    worker.send_signal(number)
    eventually(lambda: server.children() not in ([], [worker]), within=10)
    assert server.get()[0] == 200 and recorder.steps == []
    eventually(lambda: "my own hook ran" in server.log)


def test_a_busy_server_stays_listed_and_a_deadlocked_one_does_not(start, keep):
    def send(seconds):
        request = keep(socket.create_connection(("127.0.0.1", server.port)))
        request.sendall(b"GET /?%d HTTP/1.0\r\n\r\n" % seconds)

    server, watcher = start("--threads=2", options="check='/health'")
    recorder = Recorder(watcher)
    for _ in range(26):  # 13 s of work for each thread
        send(1)
    for _ in range(2):
        send(90)
    with contextlib.suppress(AssertionError):
        eventually(lambda: recorder.steps, within=13)
    assert recorder.steps == []
    reaches(watcher, {}, within=45)


@pytest.mark.parametrize("how", ["slow", "hung"])
def test_traffic_does_not_keep_a_sick_server_listed(start, tmp_path, how):
    """Its page is slow to say so, or hangs while all other requests fail."""
    server, watcher = start("--threads=4", options="check='/health'")
    (tmp_path / "sick").write_text(how)
    with repeating(lambda _: server.get(), pause=0.2):
        reaches(watcher, {})
