"""The example apps under load, through a rolling deploy, new workers and a frozen registry."""

import contextlib
import signal
import time

import pytest

from discovery import Instance, relay
from tests.support.commands import DISCOVERY, running
from tests.support.registries import KINDS
from tests.support.upstreams import Upstream, reserve_port
from tests.support.waiting import TTL, eventually, repeating
from tests.support.webservers import EXAMPLES, WebServer, gunicorn, uwsgi

pytestmark = pytest.mark.manual
SETUPS = {
    "flask-gthread-etcd": gunicorn("flask"),
    "flask-gthread-preload-consul": gunicorn("flask", "--preload"),
    "django-gthread-consul": gunicorn("django"),
    "django-gthread-preload-etcd": gunicorn("django", "--preload"),
    "flask-gevent-etcd": gunicorn("flask", "--worker-class=gevent"),
    "flask-gevent-consul": gunicorn("flask", "--worker-class=gevent"),
    "django-uwsgi-etcd": uwsgi("django"),
    "flask-uwsgi-consul": uwsgi("flask"),
    "shared-flask-gthread-consul": gunicorn("flask"),
    "shared-django-gthread-preload-etcd": gunicorn("django", "--preload"),
    "shared-flask-gevent-etcd": gunicorn("flask", "--worker-class=gevent"),
    "shared-django-uwsgi-consul": uwsgi("django"),
    "shared-flask-uwsgi-etcd": uwsgi("flask"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_no_request_is_lost(setup, keep, host, connect, tmp_path):
    registry = keep(KINDS[setup.rpartition("-")[2]]())

    def deploy():
        stack = keep(contextlib.ExitStack())
        upstream = stack.enter_context(Upstream())
        client = stack.enter_context(connect(registry))
        client.register(Instance("api", "127.0.0.1", upstream.port)).wait_ready()
        return upstream, stack  # closing it withdraws, and stops with no drain at all

    def footprint():
        """The least that each worker has had over a moment, which leaves out passing ones."""
        samples, workers = [], server.children()
        for _ in range(20):
            samples.append([(worker.num_threads(), worker.num_fds()) for worker in workers])
            time.sleep(0.03)
        return [max(min(s[w][n] for s in samples) for w in range(2)) for n in range(2)]

    def get(n):
        status, body = server.get()
        assert status == 200, (body, server.log)

    def roll():
        for index, (_, old) in enumerate(upstreams):
            upstream, _ = upstreams[index] = deploy()
            eventually(lambda upstream=upstream: len(upstream.requests) >= 5)
            old.close()

    def recycle():
        for worker in server.children():
            worker.send_signal(signal.SIGHUP if "uwsgi" in setup else signal.SIGTERM)
            eventually(lambda worker=worker: worker not in server.children())
            eventually(lambda: len(server.children()) == 2)
        # A watch that only starts after the thaw has met no outage, and so bridges none.
        eventually(lambda: all(map(has_called, server.children())))

    def has_called(worker):
        called = {each.raddr.port for each in worker.net_connections() if each.raddr}
        return called & {upstream.port for upstream, _ in upstreams}

    def freeze(meanwhile):
        (process := registry.server).freeze()
        eventually(lambda: b'"stale"' in server.get("/health")[1])
        meanwhile()
        process.thaw()
        time.sleep(TTL)  # every record has expired, and must come back
        eventually(lambda: b'"status":"ok"' in server.get("/health")[1].replace(b" ", b""))

    upstreams = [deploy() for _ in range(3)]
    share = host.folder if "shared" in setup else ""
    server = WebServer(keep, SETUPS[setup], registry.url, share, CACHE_DIR=str(tmp_path))
    server.wait_healthy()
    with repeating(get, pause=0.02) as first, repeating(get, pause=0.02) as second:
        eventually(lambda: list(tmp_path.glob("*.snapshot")))
        freeze(meanwhile=recycle)  # the new workers boot from the cache
        threads, descriptors = footprint()
        for _ in range(3):
            roll()
        freeze(meanwhile=lambda: None)
        # Two requests at a time may or may not have opened a second connection to an upstream.
        eventually(lambda: (now := footprint())[0] <= threads + 2 and now[1] <= descriptors + 3, 15)
    assert len(first) + len(second) > 200
    assert "Traceback" not in server.log + host.log
    if share:
        assert {w.pid for w in server.children()} <= set(relay.statuses(share)[0].workers)
        assert len(host.started) == 1 and "directly" not in server.log


def test_the_examples_work_together_as_their_readme_says(real, keep):
    address = f"127.0.0.1:{reserve_port(keep)}"
    api = gunicorn("api_app:app", f"--bind={address}", "--config=/dev/null")
    command = [*DISCOVERY, "register", "api", address, "--url", real.url, "--drain=0", "--", *api]
    wrapper = keep(running(command, cwd=EXAMPLES))
    server = WebServer(keep, gunicorn("flask"), real.url)
    greeting = f"Hello from port {address.partition(':')[2]}\n".encode()
    eventually(lambda: server.get() == (200, greeting))
    wrapper.terminate()
    assert wrapper.wait(15) == 0
