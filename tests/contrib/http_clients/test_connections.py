"""A connection that fails does not fail the call, if another would work."""

import socket
import threading

import pytest
import trustme

from discovery import Balancer
from testbed.cable import Listener
from tests.support.upstreams import FAILURE, URL
from tests.support.waiting import eventually


@pytest.mark.parametrize("how", ["hang up", "hang"])
@pytest.mark.parametrize("size", [1, 4])
def test_a_get_on_a_forgotten_connection_is_sent_on_a_new_one(upstream, caller, client, how, size):
    servers, call = [upstream() for _ in range(size)], caller(attempts=2)
    for _ in range(2):
        assert {call().status_code for _ in servers} == {200}
        for server in servers:
            server.forget(how)
        assert call(timeout=0.3).status_code == 200
        if how == "hang":
            break
    assert client.watch_service("api").traffic.ejections == 0


def test_a_post_is_not_but_the_next_one_has_a_new_connection(upstream, caller):
    server, call = upstream(), caller()
    call()
    server.forget("hang up")
    with pytest.raises(FAILURE):
        call("POST", body=b"once")
    assert call("POST", body=b"next").status_code == 200
    assert [body for _, _, body in server.requests] == [b"", b"once", b"next"]


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_all_of_an_instances_idle_connections_are_dropped_together(upstream, caller, client):
    def call_at_once():
        threads = [threading.Thread(target=lambda: replies.append(call())) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    server, call, replies = upstream(), caller(attempts=2), []
    server.delay = 0.2
    call_at_once()
    server.forget("hang up")
    call_at_once()
    assert len(replies) == 12 and client.watch_service("api").traffic.ejections == 0


def test_more_forgotten_connections_than_the_budget_has_retries(upstream, caller):
    servers, call = [upstream() for _ in range(60)], caller()
    for _ in servers:
        call()
    for server in servers:
        server.forget("hang up")
    assert {call().status_code for _ in servers} == {200}


def test_a_key_stays_with_an_instance_that_closed_an_idle_connection(upstream, caller):
    servers, call = [upstream() for _ in range(3)], caller(key=lambda request: "user")
    port = call().text
    for server in servers:
        server.forget("hang up")
    assert call().text == port


def test_an_only_instance_that_hangs_up_on_a_new_connection_is_not_asked_twice(upstream, caller):
    server = upstream("hang up")
    with pytest.raises(FAILURE):
        caller()()
    assert len(server.requests) == 1


class BadHandshake(Listener):
    def __init__(self, how):
        super().__init__()
        self._how = how

    def serve(self, client):
        if self._how != "closed at once":
            client.recv(1 if self._how == "reset" else 65536)
        if self._how == "no TLS":
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        if self._how == "alert":
            client.sendall(b"\x15\x03\x03\x00\x02\x02\x28")
        while self._how == "hang" and client.recv(65536):
            pass
        if self._how != "reset":
            client.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("how", ["hang", "closed", "closed at once", "reset", "no TLS", "alert"])
def test_a_post_goes_to_the_next_instance_after_a_failed_handshake(
    upstream, caller, client, discovery_registry, keep, how
):
    authority, bad = trustme.CA(), keep(BadHandshake(how))
    discovery_registry.add("api", bad.address, meta={"zone": "here"})
    good = upstream(certificate=authority.issue_cert("api.service"))
    call = caller(authority, balancers={"api": Balancer(client.watch_service("api"), zone="here")})
    assert call("POST", "https://api.service/", iter([b"once"]), timeout=1).text == str(good.port)
    assert (bad.accepted, [body for _, _, body in good.requests]) == (1, [b"once"])


def test_a_failed_dial_does_not_make_a_later_post_seem_unsent(upstream, caller):
    upstream("refuse", service="down")
    servers, call = [upstream(), upstream()], caller()
    call(), call()
    with pytest.raises(FAILURE):
        call(url="http://down.service/")
    for server in servers:
        server.forget("hang up")
    with pytest.raises(FAILURE):
        call("POST", URL)
    assert sum(len(server.requests) for server in servers) == 3


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_nor_does_one_that_the_posts_own_body_has_made(upstream, caller):
    def body():
        yield b"first"
        call(url="http://down.service/")

    upstream("refuse", service="down")
    servers, call = [upstream(), upstream()], caller()
    with pytest.raises(FAILURE):
        call("POST", body=body())
    eventually(lambda: sum(server.accepted for server in servers) == 1)
