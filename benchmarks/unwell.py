"""Calling a service with an unwell instance, beside a plain client that goes through HAProxy."""

import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import httpx
import requests

from discovery.contrib.httpx import ServiceTransport
from discovery.contrib.requests import session
from discovery.testing import MemoryRegistry

from .bench import Bench
from .results import Series

THREADS, PAUSE = 8, 0.02
SETTLING, MEASURING = 4.0, 6.0
QUICK, SLOW, NEVER = 0.005, 0.3, 600.0  # seconds that an instance takes to answer
MEASURE = "with unwell instances"
OURS = ("discovery", "discovery, httpx")

Send = Callable[[str], Any]


class Outcome(NamedTuple):
    seconds: float
    status: int


class Scenario(NamedTuple):
    name: str
    limit: float
    size: int
    unwell: int
    answers: Sequence[Outcome]
    """An unwell instance goes through these in turn."""
    method: str = "GET"


SLOW_ONE = Scenario("1 of 10 is slow: slow calls, %", 2, 10, 1, [Outcome(SLOW, 200)])
HUNG_ONE = Scenario("1 of 5 hangs: threads stuck", 3, 5, 1, [Outcome(NEVER, 200)])
ALL_DOWN = Scenario("all answer 503: requests per call", 1.35, 5, 5, [Outcome(QUICK, 503)])
SCENARIOS = [
    SLOW_ONE,
    HUNG_ONE,
    Scenario("1 of 5 answers 500: failed calls, %", 2, 5, 1, [Outcome(0, 500)]),
    Scenario(
        "1 of 5 answers 503 to every other POST: failed calls, %",
        2,
        5,
        1,
        [Outcome(QUICK, 200), Outcome(QUICK, 503)],
        "POST",
    ),
    ALL_DOWN,
]

# What its manual advises: the least busy server, passive checks, and retries where they are safe.
HAPROXY = f"""
global
    nbthread 1
defaults
    mode http
    timeout connect 3s
    timeout client {NEVER:g}s
    timeout server {NEVER:g}s
listen api
    bind fd@{{descriptor}}
    balance leastconn
    retries 2
    option redispatch 1
    retry-on conn-failure empty-response 502 503 504
    http-request disable-l7-retry if METH_POST
    default-server check observe layer7 error-limit 3 on-error mark-down
"""


def run(bench: Bench) -> None:
    contenders: dict[str, Callable[[list[int]], contextlib.AbstractContextManager[Send]]]
    contenders = {OURS[0]: _with_requests, OURS[1]: _with_httpx}
    if program := shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"):
        contenders["HAProxy"] = functools.partial(_through_haproxy, program)
    else:
        bench.say("HAProxy is left out, since it is not installed: apt install haproxy")
    for _ in bench.rounds("unwell instances", most=2):
        for scenario, (name, contender) in itertools.product(SCENARIOS, contenders.items()):
            with _instances(scenario) as (pipe, stop), contender(pipe.recv()) as send:
                figure = _measure(scenario, send, pipe, stop)
            bench.results.add(Series(MEASURE, "any", name, scenario.name), figure)


def _measure(scenario: Scenario, send: Send, pipe: Connection, stop: Callable[[], None]) -> float:
    outcomes: list[Outcome] = []
    began, done = [0.0] * THREADS, threading.Event()

    def call(number: int) -> None:
        while not done.wait(PAUSE):
            began[number], status = time.monotonic(), 0
            with contextlib.suppress(requests.RequestException, httpx.TransportError):
                status = send(scenario.method).status_code
            outcomes.append(Outcome(time.monotonic() - began[number], status))

    def counts_after(seconds: float) -> tuple[int, int]:
        time.sleep(seconds)
        pipe.send("count")
        return pipe.recv(), len(outcomes)

    threads = [threading.Thread(target=call, args=[n], name="caller") for n in range(THREADS)]
    for thread in threads:
        thread.start()
    try:
        sent_before, first = counts_after(SETTLING)
        sent, last = counts_after(MEASURING)
        stuck = sum(time.monotonic() - at > 2 for at in began)
    finally:
        done.set()
        stop()  # which ends the calls that hang
        for thread in threads:
            thread.join()
    calls = outcomes[first:last]
    if scenario is HUNG_ONE:
        return stuck
    if scenario is ALL_DOWN:
        return (sent - sent_before) / len(calls)
    return 100 * sum(each.seconds >= SLOW or each.status != 200 for each in calls) / len(calls)


@contextlib.contextmanager
def _listed(ports: list[int]) -> Iterator[MemoryRegistry]:
    with MemoryRegistry() as registry:
        for port in ports:
            registry.add("api", f"127.0.0.1:{port}")
        yield registry


@contextlib.contextmanager
def _with_requests(ports: list[int]) -> Iterator[Send]:
    with _listed(ports) as registry, session(registry.client()) as http:
        http.trust_env = False
        yield lambda method: http.request(method, "http://api.service/", timeout=NEVER)


@contextlib.contextmanager
def _with_httpx(ports: list[int]) -> Iterator[Send]:
    with _listed(ports) as registry:
        transport = ServiceTransport(registry.client())
        with httpx.Client(transport=transport, timeout=NEVER) as http:
            yield lambda method: http.request(method, "http://api.service/")


@contextlib.contextmanager
def _through_haproxy(program: str, ports: list[int]) -> Iterator[Send]:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        config = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".cfg"))
        config.write(HAPROXY.format(descriptor=listener.fileno()))
        config.writelines(f"    server s{port} 127.0.0.1:{port}\n" for port in ports)
        config.flush()
        inherited = [listener.fileno()]
        subprocess.run([program, "-c", "-q", "-f", config.name], check=True, pass_fds=inherited)
        command = [program, "-db", "-q", "-f", config.name]
        process = stack.enter_context(subprocess.Popen(command, pass_fds=inherited))
        stack.callback(process.kill)
        http = stack.enter_context(requests.Session())
        http.trust_env = False
        yield lambda method: http.request(method, url, timeout=NEVER)


@contextlib.contextmanager
def _instances(scenario: Scenario) -> Iterator[tuple[Connection, Callable[[], None]]]:
    """The pipe first gives their ports, and then answers with how many requests they have had."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[scenario, theirs], daemon=True)
    process.start()
    try:
        yield ours, process.kill
    finally:
        process.kill()
        process.join()


def _serve(scenario: Scenario, pipe: Connection) -> None:
    received = 0

    async def converse(
        answers: Iterator[Outcome], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        nonlocal received
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while await reader.readuntil(b"\r\n\r\n"):
                received += 1
                seconds, status = next(answers)
                await asyncio.sleep(seconds)
                writer.write(b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\nok" % status)

    async def main() -> None:
        servers = []
        for number in range(scenario.size):
            answers = scenario.answers if number < scenario.unwell else [Outcome(QUICK, 200)]
            handler = functools.partial(converse, itertools.cycle(answers))
            servers.append(await asyncio.start_server(handler, "127.0.0.1", 0))
        pipe.send([server.sockets[0].getsockname()[1] for server in servers])
        while await asyncio.to_thread(pipe.recv):
            pipe.send(received)

    asyncio.run(main())
