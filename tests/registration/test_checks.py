"""Checks gate a registration."""

import socket
import threading

import pytest

from discovery import Check, ConfigError, Instance, NotReady
from discovery import RegistrationState as Is
from discovery._registration.check_runner import Thresholds
from testbed.cable import Listener
from testbed.meddlers import http_reply, read_request
from tests.support.upstreams import Upstream
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


@pytest.mark.parametrize(
    ("results", "verdicts"),
    [
        ("+", "+"),
        ("--+", "??+"),
        ("---++", "??--+"),
        ("+--+--+", "+++++++"),
        ("+---+-+-++", "+++------+"),
    ],
)
def test_thresholds_keep_it_from_flapping(results, verdicts):
    thresholds, seen = Thresholds(rise=2, fall=3), ""
    for result in results:
        thresholds.note(result == "+")
        seen += {True: "+", False: "-", None: "?"}[thresholds.healthy]
    assert seen == verdicts


def test_it_is_advertised_only_while_healthy(registry, connect, name):
    healthy, client = threading.Event(), connect(registry)
    watcher = client.watch_service(name)
    recorder = Recorder(watcher)
    web = Instance(name, "127.0.0.1", 80, id="a")
    registration = client.register(web, Check(healthy.is_set, interval=0.05))
    with pytest.raises(NotReady, match="its check fails: it returned False"):
        registration.wait_ready(0.5)
    assert recorder.steps == []
    for _ in range(2):
        healthy.set()
        reaches(watcher, {"a": web}, within=TTL / 2)
        healthy.clear()
        reaches(watcher, {}, within=TTL / 2)
        assert registration.status.state is Is.UNHEALTHY


def test_checks_that_hang_or_raise_fail_and_hold_up_nothing(registry, connect, name, gate):
    client, trouble, calls = connect(registry), threading.Event(), []

    def register(id, probe):
        check = Check(probe, interval=0.05, timeout=0.5, fall=2)
        return client.register(Instance(name, "127.0.0.1", 80, id=id), check)

    hanging = [register(f"h{n}", lambda: not trouble.is_set() or gate.wait()) for n in range(6)]
    raising = register("raises", lambda: 1 / (not trouble.is_set()))
    good = register("good", lambda: calls.append(1) or True)
    watcher = client.watch_service(name)
    eventually(lambda: len(watcher.snapshot()) == 8)

    trouble.set()
    reaches(watcher, {"good"})
    assert "did not finish within 0.5 s" in str(hanging[0].status.last_error)
    assert "ZeroDivisionError" in str(raising.status.last_error)
    threads, called = threading.active_count(), len(calls)
    throughout(TTL * 1.2, lambda: good.status.state is Is.VISIBLE and "good" in watcher.snapshot())
    assert len(calls) > called + 5
    assert threading.active_count() <= threads + 2  # a hung check is not called again

    trouble.clear()
    gate.set()
    eventually(lambda: len(watcher.snapshot()) == 8)


def test_registering_again_keeps_the_verdict(memory, connect):
    client, web = connect(memory), Instance("web", "127.0.0.1", 80)
    registration = client.register(web, Check(lambda: False, interval=0.01))
    becomes(registration, Is.UNHEALTHY)
    client.register(web, Check(lambda: True, interval=60))  # one pass is less than `rise`
    throughout(0.3, lambda: registration.status.state is Is.UNHEALTHY)


def test_a_closed_registration_runs_its_check_no_more(memory, connect):
    calls = []
    check = Check(lambda: calls.append(1) or True, interval=0.01)
    with connect(memory).register(Instance("web", "127.0.0.1", 80), check) as registration:
        registration.wait_ready()
    called = len(calls)
    throughout(0.2, lambda: len(calls) <= called + 1)


def test_the_http_check_wants_a_good_status(keep, monkeypatch):
    web, proxy = keep(Upstream()), keep(Upstream())
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
    probe = Check.http(f"http://{web.address}/health é?deep=1").probe
    assert probe()
    assert (web.requests[0][0], proxy.accepted) == (["GET", "/health%20%C3%A9?deep=1"], 0)
    web.behaviour = 503
    with pytest.raises(OSError, match="answered 503"):
        probe()


def test_the_tcp_check_wants_a_connection():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        probe = Check.tcp(f"127.0.0.1:{server.getsockname()[1]}").probe
        with pytest.raises(ConnectionRefusedError):
            probe()
        server.listen()
        assert probe()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Check("http://a/"), "plain function"),
        (lambda: Check(bool, fall=0), "fall"),
        (lambda: Check.http("a:80/health"), "http://"),
        (lambda: Check.http("http://[a/"), "cannot be read"),
        (lambda: Check.tcp("a"), "no port"),
    ],
)
def test_a_bad_check_is_refused(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_registering_again_and_again_does_not_keep_a_failing_instance_listed(memory, connect):
    client, web, well = connect(memory), Instance("web", "127.0.0.1", 80), [True]

    def declare():
        return client.register(web, Check(lambda: well[0], interval=0.1))

    declare().wait_ready()
    well[0] = False
    eventually(lambda: declare().status.state is Is.UNHEALTHY, within=TTL)


class Redirecting(Listener):
    """`pages` has a status and a location for each path."""

    def __init__(self, pages):
        super().__init__()
        self._pages = pages

    def serve(self, client):
        with client.makefile("rb") as file:
            status, location = self._pages[read_request(file)[0].split()[1]]
        client.sendall(http_reply(status, b"", [("Location", location)] if location else []))


def test_an_instance_is_withheld_while_the_page_that_its_check_leads_to_fails(
    etcd, keep, connect, name
):
    pages = {"/health": (301, "/health/"), "/health/": (503, None)}
    check = Check.http(f"http://{keep(Redirecting(pages)).address}/health", interval=0.02)
    registration = connect(etcd).register(Instance(name, "127.0.0.1", 80), check)
    becomes(registration, Is.UNHEALTHY, within=TTL)
    assert "/health/ answered 503" in str(registration.status.last_error)
    assert etcd.version(name) == []
    pages["/health/"] = 200, None
    registration.wait_ready()


@pytest.mark.parametrize(
    ("status", "location", "cause"),
    [
        (308, "again?token=s3cret", "/sick answered 500"),
        (302, "http://127.0.0.1:{port}/", "answered 503"),
        (307, "/", "answered 307"),
        (301, "http://localhost:{port}/", "another host"),
        (302, None, "answered 302"),
        (304, None, "answered 304"),
    ],
)
def test_no_redirect_passes_by_itself(keep, status, location, cause):
    location = location and location.format(port=keep(Upstream(503)).port)
    pages = {"/": (status, location), "/again?token=s3cret": (303, "/sick"), "/sick": (500, None)}
    with pytest.raises(OSError, match=cause) as caught:
        Check.http(f"http://{keep(Redirecting(pages)).address}").probe()
    assert "s3cret" not in str(caught.value)
