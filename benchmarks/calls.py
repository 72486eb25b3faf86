"""Calling a service by name, beside the same library's plain client on one address."""

import contextlib
import functools
import multiprocessing
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import httpx
import requests

from discovery.contrib.grpc import channel
from discovery.contrib.httpx import ServiceTransport
from discovery.contrib.requests import session
from discovery.testing import MemoryRegistry

from .bench import Bench
from .results import Series

SIZES = (3, 300)
HTTP, GRPC = "client CPU per HTTP request, µs", "a unary gRPC call, µs"
PLAIN = "plain"
BLOCK, TURNS = 30, 60
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def run(bench: Bench) -> None:
    with _servers() as (http_ports, grpc_ports):
        for size in SIZES:
            with MemoryRegistry() as registry, contextlib.ExitStack() as stack:
                for port, grpc_port in zip(http_ports[:size], grpc_ports, strict=False):
                    registry.add("api", f"127.0.0.1:{port}", ports={"grpc": grpc_port})
                client, enter = registry.client(), stack.enter_context
                url, named = (
                    f"http://127.0.0.1:{http_ports[0]}/users/42",
                    "http://api.service/users/42",
                )
                pairs: dict[str, tuple[Any, Any]] = {
                    "requests": (session(client), requests.Session()),
                    "httpx": (
                        httpx.Client(transport=ServiceTransport(client)),
                        httpx.Client(trust_env=False),
                    ),
                }
                for library, (ours, plain) in pairs.items():
                    if library == "requests":  # reading the environment would hide our share
                        ours.trust_env = plain.trust_env = False
                    calls = (
                        functools.partial(enter(ours).get, named),
                        functools.partial(enter(plain).get, url),
                    )
                    _compare(bench, Series(HTTP, library, "", size), calls, time.process_time)
                if size == SIZES[0]:
                    direct = grpc.insecure_channel(
                        f"127.0.0.1:{grpc_ports[0]}", [("grpc.enable_http_proxy", 0)]
                    )
                    channels: tuple[Any, Any] = channel(client, "api", port="grpc"), direct
                    ours, plain = (
                        functools.partial(enter(c).unary_unary("/a/b"), b"x") for c in channels
                    )
                    _compare(
                        bench, Series(GRPC, "grpc", "", size), (ours, plain), time.perf_counter
                    )


def _compare(
    bench: Bench,
    series: Series,
    calls: tuple[Callable[[], object], ...],
    clock: Callable[[], float],
) -> None:
    """In turns, so that whatever else the machine does hits both alike."""
    contenders = list(zip(("discovery", PLAIN), calls, strict=True))
    for call in calls * max(SIZES):  # this makes the connections
        call()
    for _ in bench.rounds(f"{series.backend}: calls to {series.case} instances"):
        turns: dict[str, list[float]] = {name: [] for name, _ in contenders}
        for _ in range(TURNS):
            for name, call in bench.shuffled(contenders):
                started = clock()
                for _ in range(BLOCK):
                    call()
                turns[name].append((clock() - started) / BLOCK)
        for name, seconds in turns.items():
            bench.results.add(series._replace(contender=name), sum(seconds) / TURNS, 1e6)


@contextlib.contextmanager
def _servers() -> Iterator[tuple[list[int], list[int]]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _serve(pipe: Connection) -> None:
    """One process has all the ports. It answers whatever it reads as one HTTP request."""
    handler: Any = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("a", {"b": handler})]
    )
    grpc_ports = [server.add_insecure_port("127.0.0.1:0") for _ in range(max(SIZES))]
    server.start()
    listeners = {socket.create_server(("127.0.0.1", 0)) for _ in range(max(SIZES))}
    selector = selectors.DefaultSelector()
    for listener in listeners:
        selector.register(listener, selectors.EVENT_READ, listener)
    pipe.send(([listener.getsockname()[1] for listener in listeners], grpc_ports))
    while True:
        for sock in (key.data for key, _ in selector.select()):
            if sock in listeners:
                selector.register(accepted := sock.accept()[0], selectors.EVENT_READ, accepted)
            elif sock.recv(65536):
                sock.sendall(REPLY)
            else:
                selector.unregister(sock)
                sock.close()
