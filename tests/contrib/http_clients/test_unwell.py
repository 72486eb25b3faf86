"""What the HTTP clients tell the balancer, and the application, about each attempt."""

import contextlib
import os
import threading

import httpx
import pytest
from prometheus_client import CollectorRegistry

from discovery import ConfigError
from discovery.contrib.httpx import ServiceTransport
from discovery.contrib.prometheus import DiscoveryCollector
from testbed.cable import Listener
from testbed.meddlers import read_request
from tests.support.upstreams import FAILURE, URL
from tests.support.waiting import eventually, repeating


@pytest.mark.parametrize(("reason", "status", "delay"), [("failing", 500, 0), ("slow", 200, 0.3)])
def test_an_unwell_instance_is_avoided_and_a_metric_says_why(
    upstream, caller, client, reason, status, delay
):
    bad, *_ = [upstream(status), *(upstream() for _ in range(9))]
    bad.delay, call, metrics = delay, caller(), CollectorRegistry()
    metrics.register(DiscoveryCollector(client))
    labels = {"pid": str(os.getpid()), "service": "api", "reason": reason}

    def is_avoided():
        for _ in range(10):
            call()
        standings = client.watch_service("api").balancer.explain()
        return not next(each.used for each in standings if each.instance == bad.instance)

    eventually(is_avoided)
    assert metrics.get_sample_value("discovery_avoided_instances", labels) >= 1
    assert client.watch_service("api").traffic.retries == 0


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_an_instance_that_never_answers_holds_few_threads(upstream, caller):
    hung, *well = [upstream("hang"), *(upstream() for _ in range(4))]
    call = caller()
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(repeating(lambda _: call(timeout=60), pause=0.02))
        stack.callback(hung.drop_connections)
        stack.callback(setattr, hung, "behaviour", 200)
        eventually(lambda: sum(len(server.requests) for server in well) > 200)
        assert 1 <= len(hung.requests) <= 3


def test_retries_do_not_multiply_the_load_when_all_fail(upstream, caller, client, clock):
    servers, call = [upstream(503) for _ in range(5)], caller()
    assert {call().status_code for _ in range(100)} == {503}
    assert sum(len(server.requests) for server in servers) == pytest.approx(130, abs=1)
    assert client.watch_service("api").traffic.retries_refused > 90


def test_what_was_never_sent_needs_no_budget(upstream, caller, client):
    upstream("refuse"), upstream()
    client.watch_service("api").balancer.update(eject_after=1000, eject_for=0)
    while client.watch_service("api").balancer.may_retry():
        pass
    call = caller()
    assert {call("POST").status_code for _ in range(10)} == {200}


@pytest.mark.parametrize("behaviour", ["refuse", "hang up", 503])
def test_each_attempt_is_reported_on_the_callers_thread(bad_then_good, behaviour, caplog):
    def report(attempt):
        reports.append((attempt, threading.current_thread()))
        raise RuntimeError("a bug in the application")

    reports = []
    _, good, call = bad_then_good(behaviour, on_attempt=report)
    good.delay = 0.05
    assert call().status_code == 200
    (first, second), threads = zip(*reports, strict=True)
    assert set(threads) == {threading.current_thread()}
    assert (first.ok, first.retry, first.instance.meta) == (False, False, {"zone": "here"})
    assert isinstance(first.error, (*FAILURE, httpx.HTTPStatusError))
    assert (second.ok, second.retry, second.error) == (True, True, None)
    assert second.instance == good.instance and 0.05 <= second.seconds == second.seconds
    assert caplog.text.count("RuntimeError: a bug") == 2


def test_so_is_the_last_one_however_it_ends(upstream, caller):
    def broken():
        raise KeyError
        yield

    server, reports = upstream(), []
    call = caller(on_attempt=reports.append)
    for server.behaviour in (404, 500, "break off"):
        with contextlib.suppress(*FAILURE):
            call("POST")
    with pytest.raises(KeyError):
        call("POST", body=broken())
    assert [(each.ok, each.error is None) for each in reports] == [
        (True, True),
        (False, False),
        (False, False),
        (None, False),
    ]
    with pytest.raises(ConfigError, match="on_attempt"):
        caller(on_attempt="print")


class Streamer(Listener):
    def serve(self, client):
        with client.makefile("rb") as file:
            while read_request(file):
                client.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")


def test_open_streams_do_not_keep_calls_from_their_instance(client, discovery_registry, keep):
    discovery_registry.add("api", keep(Streamer()).address)
    http = keep(httpx.Client(transport=ServiceTransport(client)))
    for _ in range(5):
        keep(http.stream("GET", URL))
    discovery_registry.add("api", "new:80")
    assert len({client.watch_service("api").select() for _ in range(2)}) == 2
