"""The gRPC channel, with generated stubs and real servers."""

import collections
import contextlib
import gc
import importlib
import os
import queue
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import trustme

from discovery import Balancer, ConfigError, DiscoveryError, Instance, NoInstances
from discovery.contrib.grpc import channel
from discovery.contrib.grpc._replay import MAX_BYTES
from testbed.cable import Cable
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually, reaches, repeating
from tests.support.webservers import EXAMPLES

Code = grpc.StatusCode
KINDS = ["call", "with_call", "future", "Spell", "Join", "Join.future", "Echo"]
Text = Stub = add_servicer = None


@pytest.fixture(scope="module", autouse=True)
def generated(tmp_path_factory):
    global Text, Stub, add_servicer
    folder = tmp_path_factory.mktemp("stubs")
    shutil.copy(EXAMPLES / "grpc_app" / "greeter.proto", folder)
    command = re.search(r"^\$ python (.*)", (EXAMPLES.parent / "grpc.md").read_text(), re.M)[1]
    subprocess.run([sys.executable, *command.split()], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        stubs = importlib.import_module("greeter_pb2_grpc")
        Text = importlib.import_module("greeter_pb2").Text
    Stub, add_servicer = stubs.GreeterStub, stubs.add_GreeterServicer_to_server
    return folder


class Server:
    """It answers with its port. `fault` gets each call's context first."""

    def __init__(self, fault=None, credentials=None, port=0):
        self.fault, self.calls = fault or (lambda context: None), []
        self._pool = ThreadPoolExecutor(8)
        self._server = server = grpc.server(self._pool)
        add_servicer(self, server)
        address = f"127.0.0.1:{port}"
        self.port = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
        server.start()

    def _note(self, context, text):
        self.calls.append(text)
        context.set_trailing_metadata([("echo", dict(context.invocation_metadata()).get("k", ""))])
        self.fault(context)

    def Greet(self, request, context):
        self._note(context, request.text)
        return Text(text=f"{request.text}@{self.port}")

    def Spell(self, request, context):
        self._note(context, request.text)
        yield from (Text(text=each) for each in (request.text, f"@{self.port}"))

    def Join(self, requests, context):
        self._note(context, text := "".join(each.text for each in requests))
        return Text(text=f"{text}@{self.port}")

    def Echo(self, requests, context):
        self._note(context, "echo")
        yield from requests
        yield Text(text=f"@{self.port}")

    def close(self, grace=None):
        self._server.stop(grace).wait()
        self._pool.shutdown()


def letters(text):
    message = Text()
    for message.text in text:  # one object, as a thrifty caller would have it
        yield message


def invoke(stub, kind, text="hi", **options):
    if kind in ("Spell", "Echo"):
        request = Text(text=text) if kind == "Spell" else letters(text)
        return "".join(each.text for each in getattr(stub, kind)(request, **options))
    method, request = (
        (stub.Join, letters(text)) if "Join" in kind else (stub.Greet, Text(text=text))
    )
    if "future" in kind:
        return method.future(request, **options).result().text
    return (
        method.with_call(request, **options)[0]
        if kind == "with_call"
        else method(request, **options)
    ).text


def code_of(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code()


def unavailable(details="overloaded"):
    return lambda context: context.abort(Code.UNAVAILABLE, details)


@pytest.fixture
def client(discovery_registry):
    return discovery_registry.client(ready_timeout=0.5)


@pytest.fixture
def serve(discovery_registry, keep):
    def serve(fault=None, credentials=None, **fields):
        server = keep(contextlib.closing(Server(fault, credentials)))
        server.instance = discovery_registry.add("api", f"127.0.0.1:{server.port}", **fields)
        return server

    return serve


@pytest.fixture
def dial(client, keep):
    return lambda **options: Stub(keep(channel(client, "api", **options)))


@pytest.fixture
def prefer(client):
    """Options with which instances in the zone "first" are tried first."""
    return lambda: {"balancer": Balancer(client.watch_service("api"), zone="first")}


def in_flight(client):
    return sum(each.in_flight for each in client.watch_service("api").balancer.explain())


FIRST = {"meta": {"zone": "first"}}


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
    stub = Stub(grpc.intercept_channel(plain, Stamp()))
    future, stream = stub.Greet.future(Text()), stub.Echo(request_iterator=letters("a"))
    future.add_done_callback(done.put)
    assert done.get(timeout=10) is future and future.exception() is None
    assert isinstance(plain, grpc.Channel) and stream.initial_metadata() == (("first", "1"),)
    assert len(list(stream)) == 2
    for call in (future, stream, stub.Greet.with_call(Text())[1]):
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
    stub = Stub(keep(channel(client, name, port="grpc", balancer=balancer)))
    for _ in range(6):
        invoke(stub, "call")
    assert [len(server.calls) for server in servers] == [3, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_what_was_never_sent_goes_to_another_instance(
    serve, dial, prefer, discovery_registry, keep, kind
):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    good = serve()
    assert invoke(dial(**prefer()), kind, "whole") == f"whole@{good.port}"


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
    large = (Text(text="x" * (MAX_BYTES // 2)) for _ in range(4))
    assert code_of(stub.Join, large) is Code.UNAVAILABLE
    bad.fault = lambda context: None
    requests.put(Text(text="a"))
    stream = stub.Echo(iter(requests.get, None))
    assert next(stream).text == "a"
    threading.Timer(0.2, requests.put, [None]).start()
    bad.close()
    assert code_of(next, stream) is Code.UNAVAILABLE and good.calls == []


def test_a_request_iterator_that_raises_is_not_passed_off_as_whole(
    serve, dial, prefer, discovery_registry, keep
):
    def broken():
        yield Text(text="half")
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


@pytest.mark.parametrize("end", ["cancel", "drop", "close"])
def test_a_stream_is_in_flight_until_it_ends(serve, client, keep, end):
    ended, requests = threading.Event(), queue.SimpleQueue()
    serve(lambda context: context.add_callback(ended.set))
    stub = Stub(plain := keep(channel(client, "api")))
    requests.put(Text())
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
            stub.Greet(Text())


def test_a_future_can_time_out_and_be_cancelled(serve, dial, gate):
    serve(lambda context: gate.wait(5))
    future = dial().Greet.future(Text())
    with pytest.raises(grpc.FutureTimeoutError):
        future.result(0.1)
    assert future.running() and future.cancel() and future.cancelled() and future.done()
    with pytest.raises(grpc.FutureCancelledError):
        future.result()
    gate.set()


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_to_call_is_an_error_of_both_libraries(dial, kind):
    with pytest.raises(grpc.RpcError) as caught:
        invoke(dial(), kind)
    assert caught.value.code() is Code.UNAVAILABLE and isinstance(caught.value, DiscoveryError)
    assert isinstance(caught.value.__cause__, NoInstances)


def test_the_wait_for_a_first_sync_ends_with_the_deadline(discovery_registry, keep):
    stub = Stub(keep(channel(discovery_registry.client(ready_timeout=60), "api")))
    with discovery_registry.outage():
        started = time.monotonic()
        assert code_of(invoke, stub, "call", timeout=0.2) is Code.UNAVAILABLE
        assert time.monotonic() - started < 20


@pytest.mark.parametrize("kind", ["call", "future", "Echo"])
def test_wait_for_ready_waits_for_any_instance(serve, dial, discovery_registry, keep, kind):
    stub = dial()
    assert code_of(invoke, stub, kind, timeout=0.3, wait_for_ready=True) is Code.DEADLINE_EXCEEDED
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(invoke, stub, kind, timeout=20, wait_for_ready=True)
        time.sleep(0.3)
        good = serve()
        assert reply.result() == f"hi@{good.port}"


def test_channel_ready_future(serve, client, discovery_registry, keep):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}")
    ready = grpc.channel_ready_future(keep(channel(client, "api")))
    with pytest.raises(grpc.FutureTimeoutError):
        ready.result(0.3)
    serve()
    ready.result(20)


def test_tls_with_a_name_and_call_credentials(serve, dial):
    authority, tokens = trustme.CA(), []

    def secured(name):
        certificate = authority.issue_cert(name)
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        note = lambda context: tokens.append(dict(context.invocation_metadata())["authorization"])  # noqa: E731
        return serve(note, grpc.ssl_server_credentials([pair]))

    right, wrong = secured("api.internal"), secured("other.internal")
    trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    stub, token = (
        dial(credentials=trust, server_name="api.internal"),
        grpc.access_token_call_credentials("t"),
    )
    assert {invoke(stub, "call", credentials=token) for _ in range(4)} == {f"hi@{right.port}"}
    assert wrong.calls == [] and tokens == ["Bearer t"] * 4


def test_a_removed_instances_channel_closes_with_its_last_call(
    serve, dial, discovery_registry, keep
):
    cable = keep(Cable("grpc", keep(contextlib.closing(Server()))))
    instance, requests = discovery_registry.add("api", cable.address), queue.SimpleQueue()
    stream = dial().Echo(iter(requests.get, None))
    discovery_registry.remove(instance)
    requests.put(Text(text="still"))
    assert next(stream).text == "still"
    requests.put(None)
    assert len(list(stream)) == 1
    eventually(lambda: not cable._open)


def test_a_thousand_replacements_leak_nothing(dial, discovery_registry, keep):
    server = grpc.server(keep(ThreadPoolExecutor(2)))
    add_servicer(keep(contextlib.closing(Server())), server)
    ports = [server.add_insecure_port("127.0.0.1:0") for _ in range(1010)]
    server.start()
    keep(contextlib.ExitStack()).callback(lambda: server.stop(None).wait())
    stub, process = dial(), psutil.Process()
    for number, port in enumerate(ports):
        instance = discovery_registry.add("api", f"127.0.0.1:{port}")
        invoke(stub, "future" if number % 2 else "call")
        discovery_registry.remove(instance)
        if number == 9:
            descriptors, threads = process.num_fds(), threading.active_count()
    eventually(
        lambda: process.num_fds() <= descriptors + 5 and threading.active_count() <= threads + 2
    )
    gc.collect()
    assert sum(isinstance(each, grpc._channel.Channel) for each in gc.get_objects()) < 5


def test_replacing_every_server_under_traffic_loses_no_call(real, connect, keep, name):
    def deploy():
        server = keep(contextlib.closing(Server()))
        registration = connect(real).register(
            Instance(
                name, "127.0.0.1", server.port, id=str(server.port), ports={"grpc": server.port}
            )
        )
        registration.wait_ready()
        return server, registration

    client = connect(real)
    stub, running = Stub(keep(channel(client, name, port="grpc"))), [deploy() for _ in range(3)]
    with contextlib.ExitStack() as threads:
        done = [
            threads.enter_context(repeating(lambda n, k=kind: invoke(stub, k, timeout=30), 0.005))
            for kind in KINDS
        ]
        for _ in range(6):
            running.append(new := deploy())
            eventually(lambda new=new: len(new[0].calls) > 10)
            server, registration = running.pop(0)
            registration.close()
            reaches(client.watch_service(name), {str(each.port) for each, _ in running})
            time.sleep(0.3)  # its drain
            server.close(grace=10)
    assert all(len(each) > 20 for each in done)


FORKING = """
import os, sys, threading, discovery, greeter_pb2, greeter_pb2_grpc
from discovery.contrib.grpc import channel
stub = greeter_pb2_grpc.GreeterStub(channel(discovery.Client(sys.argv[1]), sys.argv[2]))
assert threading.active_count() == 1
for _ in range(3):
    if os.fork() == 0:
        stub.Greet(greeter_pb2.Text(), timeout=20)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_the_example_runs_and_a_channel_can_be_made_before_a_fork(real, keep, generated, name):
    example = re.search(
        r'title="greet.py"\n(.*?)^```', (EXAMPLES.parent / "grpc.md").read_text(), re.S | re.M
    )[1]
    run = {"cwd": generated, "env": {**os.environ, "DISCOVERY_URL": real.url}, "timeout": 60}
    assert subprocess.check_output([sys.executable, "-c", example], **run) == b"Hello, world\n"
    real.add_instance(name, "a", (server := keep(contextlib.closing(Server()))).port)
    subprocess.run([sys.executable, "-c", FORKING, real.url, name], check=True, **run)
    assert len(server.calls) == 3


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
    good, stub, request = serve(), dial(**prefer()), Text(text="then")
    future, request.text = stub.Greet.future(request), "now"
    assert future.result().text == f"then@{good.port}"
    assert code_of(stub.Greet, "no message") is Code.INTERNAL


def test_neither_a_failed_call_nor_a_dropped_channel_is_kept(serve, client):
    serve(lambda context: context.abort(Code.NOT_FOUND, ""))
    plain = channel(client, "api")
    future = Stub(plain).Greet.future(Text())
    assert code_of(future.result) is Code.NOT_FOUND and "NOT_FOUND" in future.debug_error_string()
    references = [weakref.ref(each) for each in (future, plain._instances)]
    del future, plain
    eventually(lambda: gc.collect() is not None and not any(each() for each in references))


def test_a_stream_that_waits_for_an_instance_takes_no_more_threads(
    serve, dial, discovery_registry, keep
):
    class Requests:  # all that gRPC asks of one, and it ends only once
        def __next__(self):
            if (text := texts.get()) is None:
                raise StopIteration
            return Text(text=text)

    texts, before = queue.SimpleQueue(), threading.active_count()
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}")
    future = dial(idempotent="Join").Join.future(Requests(), timeout=30, wait_for_ready=True)
    time.sleep(1.5)
    assert threading.active_count() < before + 12
    for text in ("a", None):
        texts.put(text)
    good = serve()
    assert future.result().text == f"a@{good.port}"


def test_waiting_futures_are_each_carried_out_once(serve, dial, client, keep):
    keep(contextlib.ExitStack()).callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)
    stub = dial()
    futures = [stub.Greet.future(Text(text=str(n)), 30, wait_for_ready=True) for n in range(30)]
    with repeating(lambda _: [future.done() for future in futures], pause=0):
        time.sleep(0.5)
        server = serve()
        eventually(lambda: all(future.done() for future in futures))
    assert sorted(map(int, server.calls)) == list(range(30))
    client.close()
    assert code_of(invoke, stub, "call", wait_for_ready=True) is Code.UNAVAILABLE
