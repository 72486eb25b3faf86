"""The channels to the instances: TLS, replacement and leaks."""

import contextlib
import gc
import os
import queue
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

from discovery import Instance
from discovery.contrib.grpc import channel
from testbed.cable import Cable
from tests.support.greeter import (
    KINDS,
    Code,
    Server,
    code_of,
    invoke,
    stubs,
)
from tests.support.manual import example
from tests.support.waiting import eventually, reaches, repeating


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


@pytest.mark.parametrize("has_heard_of_it", [True, False])
def test_a_removed_instances_channel_closes_with_its_last_call(
    serve, dial, discovery_registry, keep, monkeypatch, has_heard_of_it
):
    if not has_heard_of_it:  # the removal overtakes the first call of the channel's listener
        monkeypatch.setattr(
            "discovery._watch.listeners.ChangeListeners.catch_up", lambda self: None
        )
    cable = keep(Cable("grpc", keep(contextlib.closing(Server()))))
    instance, requests = discovery_registry.add("api", cable.address), queue.SimpleQueue()
    stream = dial().Echo(iter(requests.get, None))
    discovery_registry.remove(instance)
    requests.put(stubs.Text(text="still"))
    assert next(stream).text == "still"
    requests.put(None)
    assert len(list(stream)) == 1
    eventually(lambda: not cable._open)


def test_a_thousand_replacements_leak_nothing(dial, discovery_registry, keep):
    server = grpc.server(keep(ThreadPoolExecutor(2)))
    stubs.add_servicer(keep(contextlib.closing(Server())), server)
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
    assert sum(type(each) is grpc._channel.Channel for each in gc.get_objects()) < 5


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
    stub, running = (
        stubs.Stub(keep(channel(client, name, port="grpc"))),
        [deploy() for _ in range(3)],
    )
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


@pytest.mark.manual
def test_the_example_runs_and_a_channel_can_be_made_before_a_fork(real, keep, generated, name):
    code = example("grpc.md", "greet.py")
    run = {"cwd": generated, "env": {**os.environ, "DISCOVERY_URL": real.url}, "timeout": 60}
    assert subprocess.check_output([sys.executable, "-c", code], **run) == b"Hello, world\n"
    real.add_instance(name, "a", (server := keep(contextlib.closing(Server()))).port)
    subprocess.run([sys.executable, "-c", FORKING, real.url, name], check=True, **run)
    assert len(server.calls) == 3


def test_neither_a_failed_call_nor_a_dropped_channel_is_kept(serve, client):
    serve(lambda context: context.abort(Code.NOT_FOUND, ""))
    plain = channel(client, "api")
    future = stubs.Stub(plain).Greet.future(stubs.Text())
    assert code_of(future.result) is Code.NOT_FOUND and "NOT_FOUND" in future.debug_error_string()
    references = [weakref.ref(each) for each in (future, plain._instances)]
    del future, plain
    eventually(lambda: gc.collect() is not None and not any(each() for each in references))
