"""Replies that no healthy etcd gives on request: each is an error for that call alone."""

import contextlib
import itertools
import time
import tracemalloc

import pytest
from hyperframe.frame import (
    ContinuationFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PushPromiseFrame,
    RstStreamFrame,
)

from discovery import Refused, Unavailable
from discovery._connection import load_backend
from tests.support.http2 import Http2Server, begin, data, empty_reply, end, headers, prefixed

TIMEOUT = 0.5
REFUSED_STREAM = 7
FULL_FRAME = bytes(2**14)


@pytest.fixture
def server(keep):
    return keep(Http2Server())


@pytest.fixture
def connection(server):
    backend = load_backend(server.url, {"ttl": 3 * TIMEOUT, "max_bytes": 2**22})
    connection = backend.connect(backend.endpoints[0])
    yield connection
    connection.close()


def endless(first, frame):
    """It runs for far longer than any call may."""
    ends_at = time.monotonic() + 20
    yield first
    yield from itertools.takewhile(lambda _: time.monotonic() < ends_at, itertools.repeat(frame))


def dribble(stream):
    for part in endless(
        begin(stream) + data(stream, prefixed(bytes(9999))[:5]), data(stream, b"x")
    ):
        time.sleep(0.05)
        yield part


BAD_REPLIES = {
    "HTTP/1.1": (lambda s: [b"HTTP/1.1 400 Bad Request\r\n\r\n"], "is not HTTP/2"),
    "a web page": (lambda s: [headers(s, (":status", "502")), data(s, b"<html>")], "status 502"),
    "no status": (lambda s: [begin(s), data(s, prefixed(b""), last=True)], "without a status"),
    "no message": (lambda s: [begin(s), end(s)], "without a reply"),
    "half a message": (lambda s: [begin(s), data(s, prefixed(b"abc")[:-1]), end(s)], "truncated"),
    "another protocol's": (lambda s: [begin(s), data(s, prefixed(b"\xff")), end(s)], "not etcd's"),
    "compressed": (lambda s: [begin(s), data(s, b"\1\0\0\0\0"), end(s)], "compressed"),
    "a reset": (lambda s: [begin(s), RstStreamFrame(s, 2).serialize()], "reset the request"),
    "a push": (
        lambda s: [PushPromiseFrame(s, 2, flags=["END_HEADERS"]).serialize()],
        "not valid HTTP/2",
    ),
    "an oversized message": (
        lambda s: endless(begin(s) + data(s, b"\0\xff\xff\xff\xff"), data(s, FULL_FRAME)),
        "max_bytes|overruns",
    ),
    "endless messages": (
        lambda s: endless(begin(s), data(s, prefixed(b""))),
        "more than one message",
    ),
    "endless headers": (
        lambda s: endless(
            HeadersFrame(s).serialize(), ContinuationFrame(s, FULL_FRAME).serialize()
        ),
        "not valid HTTP/2",
    ),
    "endless empty frames": (lambda s: endless(begin(s), data(s, b"") * 100), "in time"),
    "endless pings": (lambda s: endless(begin(s), PingFrame(0).serialize() * 10), "in time"),
    "a dribble": (dribble, "in time"),
}


@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_a_bad_reply_is_an_error_in_bounded_time_and_memory(server, connection, kind):
    connection.ping()
    server.answer, complaint = BAD_REPLIES[kind]
    started = time.monotonic()
    tracemalloc.start()
    try:
        with pytest.raises((Unavailable, Refused), match=complaint):
            connection.ping()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("kind", ["a web page", "no status", "half a message", "a reset"])
def test_a_bad_reply_costs_the_next_call_nothing(server, connection, kind):
    server.answer = BAD_REPLIES[kind][0]
    with pytest.raises(Unavailable):
        connection.ping()
    server.answer = empty_reply
    connection.ping()
    assert server.accepted == 1


def test_a_reply_that_follows_a_goaway_is_read_and_the_next_call_dials_again(server, connection):
    server.answer = lambda stream: [GoAwayFrame(0, stream).serialize(), *empty_reply(stream)]
    connection.put("k", b"1")
    connection.put("k", b"2")
    assert (server.requests, server.accepted) == (2, 2)


@pytest.mark.parametrize("refusal", [GoAwayFrame(0, 0), RstStreamFrame(1, REFUSED_STREAM)])
def test_a_request_that_was_certainly_not_handled_is_sent_again(server, connection, refusal):
    server.answer = lambda s: empty_reply(s) if server.requests > 1 else [refusal.serialize()]
    connection.put("k", b"1")
    assert (server.requests, server.accepted) == (2, 2)


def test_a_request_that_may_have_been_handled_is_not_sent_again(server, connection):
    server.answer = lambda stream: server.drop_connections() or []
    with pytest.raises(Unavailable, match="dropped the connection"):
        connection.put("k", b"1")
    assert server.requests == 1


def test_a_server_that_refuses_every_request_is_not_spun_on(server, connection):
    server.answer = lambda stream: [GoAwayFrame(0, 0).serialize()]
    with pytest.raises(Unavailable, match="takes no more requests"):
        connection.ping()
    assert server.requests <= 5


@pytest.mark.parametrize("what", ["a goaway", "its end"])
def test_what_waits_in_an_idle_connection_is_read_before_a_request(server, connection, what):
    connection.ping()
    for sock in list(server._open) * (what == "a goaway"):
        sock.sendall(PingFrame(0).serialize() + GoAwayFrame(0, 1).serialize())
    if what == "its end":
        server.drop_connections()
    connection.put("k", b"1")
    assert (server.requests, server.accepted) == (2, 2)


@pytest.mark.parametrize("megabytes", [6, 16])
def test_a_long_request_is_sent_whole_to_a_server_that_says_nothing_meanwhile(server, megabytes):
    backend = load_backend(server.url, {"ttl": 30})
    with contextlib.closing(backend.connect(backend.endpoints[0])) as connection:
        connection.put("k", bytes(megabytes * 2**20))
    assert server.requests == 1
