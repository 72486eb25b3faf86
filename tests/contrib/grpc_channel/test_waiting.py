"""Calls that find no instance, or wait for one."""

import contextlib
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from discovery import DiscoveryError, NoInstances
from discovery.contrib.grpc import channel
from tests.support.greeter import (
    KINDS,
    Code,
    code_of,
    invoke,
    stubs,
)
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually, repeating


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_to_call_is_an_error_of_both_libraries(dial, kind):
    with pytest.raises(grpc.RpcError) as caught:
        invoke(dial(), kind)
    assert caught.value.code() is Code.UNAVAILABLE and isinstance(caught.value, DiscoveryError)
    assert isinstance(caught.value.__cause__, NoInstances)


def test_the_wait_for_a_first_sync_ends_with_the_deadline(discovery_registry, keep):
    stub = stubs.Stub(keep(channel(discovery_registry.client(ready_timeout=60), "api")))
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


def test_a_stream_that_waits_for_an_instance_takes_no_more_threads(
    serve, dial, discovery_registry, keep
):
    class Requests:  # all that gRPC asks of one, and it ends only once
        def __next__(self):
            if (text := texts.get()) is None:
                raise StopIteration
            return stubs.Text(text=text)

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
    futures = [
        stub.Greet.future(stubs.Text(text=str(n)), 30, wait_for_ready=True) for n in range(30)
    ]
    with repeating(lambda _: [future.done() for future in futures], pause=0):
        time.sleep(0.5)
        server = serve()
        eventually(lambda: all(future.done() for future in futures))
    assert sorted(map(int, server.calls)) == list(range(30))
    client.close()
    assert code_of(invoke, stub, "call", wait_for_ready=True) is Code.UNAVAILABLE
