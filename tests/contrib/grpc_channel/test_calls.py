"""Each kind of call, with its options, is balanced."""

import collections
import contextlib
import gc
import queue
import threading

import grpc
import pytest

from discovery import Balancer, ConfigError, Instance
from discovery.contrib.grpc import channel
from tests.support.greeter import (
    FIRST,
    KINDS,
    Code,
    Server,
    code_of,
    in_flight,
    invoke,
    letters,
    stubs,
)
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_call_is_balanced_by_weight(serve, dial, client, kind):
    light, heavy, stub = serve(), serve(weight=2), dial()
    replies = collections.Counter(invoke(stub, kind) for _ in range(6))
    assert replies == {f"hi@{light.port}": 2, f"hi@{heavy.port}": 4}
    assert in_flight(client) == 0 and client.watch_service("api").traffic.failures == 0


def test_metadata_callbacks_and_interceptors(serve, client, keep):
    class Stamp(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            return continuation(details._replace(metadata=[("k", "stamped")]), request)

        intercept_stream_stream = intercept_unary_unary

    serve(lambda context: context.send_initial_metadata([("first", "1")]))
    plain, done = keep(channel(client, "api")), queue.SimpleQueue()
    stub = stubs.Stub(grpc.intercept_channel(plain, Stamp()))
    future, stream = stub.Greet.future(stubs.Text()), stub.Echo(request_iterator=letters("a"))
    future.add_done_callback(done.put)
    assert done.get(timeout=10) is future and future.exception() is None
    assert isinstance(plain, grpc.Channel) and stream.initial_metadata() == (("first", "1"),)
    assert len(list(stream)) == 2
    for call in (future, stream, stub.Greet.with_call(stubs.Text())[1]):
        assert (call.code(), call.trailing_metadata()) == (Code.OK, (("echo", "stamped"),))
        assert not call.is_active() and not call.cancel()


def test_a_named_port_and_a_key(serve, dial, client, discovery_registry, keep):
    servers = [keep(contextlib.closing(Server())) for _ in range(3)]
    for number, server in enumerate(servers):
        discovery_registry.add("api", f"127.0.0.1:{number + 1}", ports={"grpc": server.port})
    without = serve()
    stub = dial(port="grpc", key=lambda method, request, metadata: request.text)
    reference = Balancer(client.watch_service("api"), port="grpc")
    for user in "abcdefgh":
        port = reference.select(user).ports["grpc"]
        assert {invoke(stub, "call", user) for _ in range(2)} == {f"{user}@{port}"}
    assert without.calls == []
    assert invoke(dial(port=without.port), "call") == f"hi@{without.port}"
    with pytest.raises(grpc.RpcError, match="no port named 'grcp'"):
        invoke(dial(port="grcp"), "call")


@pytest.mark.parametrize("own_balancer", [False, True])
def test_instances_that_differ_only_in_the_named_port_both_get_calls(
    etcd, keep, connect, name, own_balancer
):
    client, servers = connect(etcd), [keep(contextlib.closing(Server())) for _ in range(2)]
    for server in servers:
        fields = {"id": str(server.port), "ports": {"grpc": server.port}}
        client.register(Instance(name, "127.0.0.1", 80, **fields)).wait_ready()
    balancer = Balancer(client.watch_service(name), zone="a") if own_balancer else None
    stub = stubs.Stub(keep(channel(client, name, port="grpc", balancer=balancer)))
    for _ in range(6):
        invoke(stub, "call")
    assert [len(server.calls) for server in servers] == [3, 3]


@pytest.mark.parametrize("end", ["cancel", "drop", "close"])
def test_a_stream_is_in_flight_until_it_ends(serve, client, keep, end):
    ended, requests = threading.Event(), queue.SimpleQueue()
    serve(lambda context: context.add_callback(ended.set))
    stub = stubs.Stub(plain := keep(channel(client, "api")))
    requests.put(stubs.Text())
    next(stream := stub.Echo(iter(requests.get, None)))
    assert in_flight(client) == 1 and stream.is_active()
    if end == "drop":
        del stream
        gc.collect()
    else:
        stream.cancel() if end == "cancel" else plain.close()
        assert code_of(next, stream) is stream.code() is Code.CANCELLED
    assert ended.wait(10)
    requests.put(None)
    eventually(lambda: in_flight(client) == 0)
    assert client.watch_service("api").traffic.failures == 0
    if end == "close":
        with pytest.raises(ValueError, match="closed channel"):
            stub.Greet(stubs.Text())


def test_a_future_can_time_out_and_be_cancelled(serve, dial, gate):
    serve(lambda context: gate.wait(5))
    future = dial().Greet.future(stubs.Text())
    with pytest.raises(grpc.FutureTimeoutError):
        future.result(0.1)
    assert future.running() and future.cancel() and future.cancelled() and future.done()
    with pytest.raises(grpc.FutureCancelledError):
        future.result()
    gate.set()


@pytest.mark.parametrize(
    "options", [{"port": "a b"}, {"port": 0}, {"attempts": 0}, {"credentials": "tls"}]
)
def test_bad_options_are_refused(client, options):
    with pytest.raises(ConfigError):
        channel(client, "api", **options)


def test_a_future_sends_the_request_as_it_was_when_it_was_made(
    serve, dial, prefer, discovery_registry, keep
):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    good, stub, request = serve(), dial(**prefer()), stubs.Text(text="then")
    future, request.text = stub.Greet.future(request), "now"
    assert future.result().text == f"then@{good.port}"
    assert code_of(stub.Greet, "no message") is Code.INTERNAL
