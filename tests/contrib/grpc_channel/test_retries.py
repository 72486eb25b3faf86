"""What goes to another instance after a failure, and what ejects one."""

import contextlib
import queue
import socket
import threading
import time

import grpc
import pytest

from discovery.contrib.grpc import channel
from discovery.contrib.grpc._replay import MAX_BYTES
from discovery.testing import MemoryRegistry
from tests.support.greeter import (
    FIRST,
    KINDS,
    Code,
    code_of,
    in_flight,
    invoke,
    stubs,
    unavailable,
)
from tests.support.upstreams import reserve_port


@pytest.mark.parametrize("kind", KINDS)
def test_what_was_never_sent_goes_to_another_instance(
    serve, dial, prefer, discovery_registry, keep, kind
):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    good = serve()
    assert invoke(dial(**prefer()), kind, "whole") == f"whole@{good.port}"


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_attempt_goes_to_a_fallback(serve, discovery_registry, keep, kind):
    far, main = serve(), keep(MemoryRegistry())
    for _ in range(4):
        main.add("api", f"127.0.0.1:{reserve_port(keep)}")
    stub = stubs.Stub(keep(channel(main.client(fallback=discovery_registry.url), "api")))
    assert invoke(stub, kind, "whole") == f"whole@{far.port}"


def test_an_instance_that_never_answers_a_connect_is_passed_over(
    serve, dial, prefer, discovery_registry, keep
):
    silent = keep(socket.create_server(("127.0.0.1", 0)))
    discovery_registry.add("api", f"127.0.0.1:{silent.getsockname()[1]}", **FIRST)
    good, stub = serve(), dial(**prefer(), options=[("grpc.min_reconnect_backoff_ms", 1000)])
    assert invoke(stub, "call", timeout=10) == f"hi@{good.port}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("declared", [False, True])
def test_what_may_have_been_carried_out_goes_again_only_if_declared(
    serve, dial, prefer, kind, declared
):
    bad, good = serve(**FIRST), serve()
    # As a server would say whose own call to a neighbour has failed.
    bad.fault = unavailable(
        f"failed to connect to all addresses; ipv4:127.0.0.1:{bad.port}: refused"
    )
    stub = dial(
        **prefer(), idempotent=["Greet", "/example.Greeter/Spell", "Join", "Echo"] * declared
    )
    if declared:
        assert invoke(stub, kind) == f"hi@{good.port}"
    else:
        assert code_of(invoke, stub, kind) is Code.UNAVAILABLE
    assert (len(bad.calls), len(good.calls)) == (1, declared)


def test_a_stream_is_not_begun_again_after_a_response_or_with_requests_dropped(serve, dial, prefer):
    bad, good, requests = serve(unavailable(), **FIRST), serve(), queue.SimpleQueue()
    stub = dial(**prefer(), idempotent=["Join", "Echo"])
    large = (stubs.Text(text="x" * (MAX_BYTES // 2)) for _ in range(4))
    assert code_of(stub.Join, large) is Code.UNAVAILABLE
    bad.fault = lambda context: None
    requests.put(stubs.Text(text="a"))
    stream = stub.Echo(iter(requests.get, None))
    assert next(stream).text == "a"
    threading.Timer(0.2, requests.put, [None]).start()
    bad.close()
    assert code_of(next, stream) is Code.UNAVAILABLE and good.calls == []


def test_a_request_iterator_that_raises_is_not_passed_off_as_whole(
    serve, dial, prefer, discovery_registry, keep
):
    def broken():
        yield stubs.Text(text="half")
        raise OSError

    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    serve()
    assert code_of(dial(**prefer()).Join, broken()) is Code.UNKNOWN


@pytest.mark.parametrize(("code", "tried"), [(Code.UNAVAILABLE, 3), (Code.INTERNAL, 6)])
def test_only_failures_of_the_instance_eject_it(serve, dial, prefer, code, tried):
    bad, _, stub = (
        serve(lambda context: context.abort(code, ""), **FIRST),
        serve(),
        dial(**prefer()),
    )
    for _ in range(6):
        with contextlib.suppress(grpc.RpcError):
            invoke(stub, "future")
    assert len(bad.calls) == tried


@pytest.mark.parametrize("kind", ["call", "future"])
def test_attempts_are_bounded_and_share_the_deadline(serve, dial, client, kind):
    left = []

    def slow(context):
        left.append(context.time_remaining())
        time.sleep(0.3)
        unavailable()(context)

    for _ in range(4):
        serve(slow)
    assert code_of(invoke, dial(idempotent="Greet"), kind, timeout=20) is Code.UNAVAILABLE
    assert len(left) == 3 and left[2] < left[0] - 0.4
    assert (
        code_of(invoke, dial(idempotent="Greet", attempts=9), kind, timeout=0.5)
        is Code.DEADLINE_EXCEEDED
    )
    assert len(left) <= 5 and in_flight(client) == 0


@pytest.mark.parametrize(("code", "avoided"), [(Code.INTERNAL, 1), (Code.NOT_FOUND, 0)])
def test_an_instance_with_more_errors_than_its_peers_is_avoided(serve, dial, client, code, avoided):
    serve(lambda context: context.abort(code, "")), serve(), serve()
    stub = dial()
    for _ in range(40):
        with contextlib.suppress(grpc.RpcError):
            invoke(stub, "call")
    assert client.watch_service("api").traffic.avoided["failing"] == avoided


def test_retries_do_not_multiply_the_load_when_all_fail(serve, dial, clock):
    servers, stub = [serve(unavailable()) for _ in range(3)], dial(idempotent="Greet")
    assert {code_of(invoke, stub, "call") for _ in range(100)} == {Code.UNAVAILABLE}
    assert sum(len(server.calls) for server in servers) == pytest.approx(130, abs=1)
