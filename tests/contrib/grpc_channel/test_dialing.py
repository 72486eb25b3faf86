"""A call goes by a connection that works, and a connection that does not is made anew."""

import contextlib
import json
import socket
import threading

import grpc
import pytest
import trustme

from discovery.contrib.grpc import channel
from testbed.cable import Cable
from tests.support.greeter import KINDS, Code, Server, code_of, invoke, stubs
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", ["call", "future", "Spell"])
def test_a_connection_that_has_gone_silent_is_dialed_again(dial, discovery_registry, keep, kind):
    cable = keep(Cable("grpc", server := keep(contextlib.closing(Server()))))
    discovery_registry.add("api", cable.address)
    invoke(stub := dial(), kind)
    cable.swallow()
    cable.mend()
    assert code_of(invoke, stub, kind, timeout=0.3) is Code.DEADLINE_EXCEEDED
    assert invoke(stub, kind, timeout=10) == f"hi@{server.port}"


def test_a_timeout_beside_calls_that_are_answered_keeps_the_connection(
    dial, discovery_registry, keep, gate
):
    server = keep(contextlib.closing(Server(lambda _: server.calls == ["slow"] and gate.wait(9))))
    discovery_registry.add("api", (cable := keep(Cable("grpc", server))).address)
    stub = dial()
    slow = stub.Greet.future(stubs.Text(text="slow"), timeout=2)
    eventually(lambda: server.calls)
    invoke(stub, "call")
    assert slow.code() is Code.DEADLINE_EXCEEDED
    invoke(stub, "call")
    assert cable.accepted == 1
    gate.set()


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_timeout_is_not_spent_on_an_instance_that_never_connects(
    serve, dial, discovery_registry, keep, kind
):
    silent = keep(socket.create_server(("127.0.0.1", 0)))
    discovery_registry.add("api", f"127.0.0.1:{silent.getsockname()[1]}")
    good, stub = serve(), dial()
    assert {invoke(stub, kind, timeout=2) for _ in range(6)} == {f"hi@{good.port}"}


def test_instances_that_are_all_slow_to_connect_are_still_reached(dial, discovery_registry, keep):
    for _ in range(3):
        cable = keep(Cable("grpc", keep(contextlib.closing(Server()))))
        cable.slow(round_trip=0.8)
        discovery_registry.add("api", cable.address)
    assert invoke(dial(), "call", timeout=10).startswith("hi@")


@pytest.mark.parametrize(
    "option",
    [
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.lb_policy_name", "pick_first"),
        *(
            ("grpc.service_config", json.dumps({"loadBalancingConfig": [{policy: {}}]}))
            for policy in ("round_robin", "weighted_round_robin")
        ),
        ("grpc.enable_retries", 0),
    ],
)
def test_options_from_a_plain_channel_cost_no_failover(
    serve, dial, discovery_registry, keep, option
):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}")
    good, stub = serve(), dial(options=[option])
    assert {invoke(stub, "call") for _ in range(6)} == {f"hi@{good.port}"}


@pytest.mark.parametrize("how", ["raises", "reports"])
def test_credentials_that_fail_eject_nobody(serve, dial, client, how):
    def plugin(context, callback):
        if how == "raises":
            raise OSError("the token service is down")
        callback((), OSError("the token service is down"))

    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    serve(credentials=grpc.ssl_server_credentials([pair]))
    stub = dial(credentials=grpc.ssl_channel_credentials(authority.cert_pem.bytes()))
    for _ in range(5):
        code_of(invoke, stub, "call", credentials=grpc.metadata_call_credentials(plugin))
    assert client.watch_service("api").traffic.failures == 0


def test_a_watcher_that_was_closed_is_replaced(serve, dial, client, discovery_registry):
    old, stub = serve(), dial()
    invoke(stub, "call")
    client.watch_service("api").close()
    new = serve()
    discovery_registry.remove(old.instance)
    assert invoke(stub, "future") == f"hi@{new.port}"


@pytest.mark.parametrize("listed", [False, True])
def test_many_waiting_futures_share_one_thread_and_one_look(
    serve, dial, client, discovery_registry, keep, listed
):
    if listed:
        discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}")
    stub, before = dial(), threading.active_count()
    futures = [stub.Greet.future(stubs.Text(), 60, wait_for_ready=True) for _ in range(100)]
    with pytest.raises(grpc.FutureTimeoutError):
        futures[0].result(1)
    assert threading.active_count() <= before + 8
    assert client.watch_service("api").traffic.requests <= 100
    assert futures.pop().cancel()
    server = serve()
    assert {future.result().text for future in futures} == {f"@{server.port}"}


def test_closing_the_channel_ends_a_call_that_waits_for_a_dial(client, discovery_registry, keep):
    silent = keep(socket.create_server(("127.0.0.1", 0)))
    discovery_registry.add("api", f"127.0.0.1:{silent.getsockname()[1]}")
    with channel(client, "api") as plain:
        future = stubs.Stub(plain).Greet.future(stubs.Text())
    assert future.exception(10).code() is Code.CANCELLED
