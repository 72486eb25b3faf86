"""A service in two registries, beside the same number of instances in one."""

import contextlib
import statistics
import time
import timeit
from multiprocessing.connection import Connection

import discovery
from testbed.etcd import Etcd

from .bench import Bench
from .processes import spawned
from .results import Series

DELAY, SELECT = "write to listener in a union, ms", "select() in a union, ns"
UNION, SINGLE = "discovery", "one registry"
SIZES = (100, 10_000)


def run(bench: Bench) -> None:
    """Two roots of one etcd stand for two registries, so that a write takes both equally long."""
    if "etcd" not in bench.kinds:
        return
    for size in [each for each in SIZES if each <= max(bench.scale.sizes)]:
        with Etcd() as etcd, discovery.Client(etcd.url) as writer, contextlib.ExitStack() as stack:
            roots = {UNION: ["/a", "/b"], SINGLE: ["/c"]}
            pipes = {}
            for contender, own in roots.items():
                etcd.fill({_key(own[n % len(own)], n): _address(n, 80) for n in range(size)})
                urls = [f"{etcd.url}?root={root}" for root in own]
                pipes[contender] = stack.enter_context(spawned(_serve, urls))
                pipes[contender].recv()
            for round in bench.rounds(f"a union of {size:,}"):
                delays: dict[str, list[float]] = {contender: [] for contender in pipes}
                for n in range(bench.scale.writes):
                    for contender in bench.shuffled(list(pipes)):
                        own, port = roots[contender], 81 + round * bench.scale.writes + n
                        key, sent_at = _key(own[n % len(own)], n % size), time.monotonic()
                        writer.put(key, _address(n % size, port))
                        delays[contender].append(pipes[contender].recv() - sent_at)
                costs: dict[str, list[float]] = {contender: [] for contender in pipes}
                for contender in [each for _ in range(10) for each in bench.shuffled(list(pipes))]:
                    pipes[contender].send(None)
                    costs[contender].append(pipes[contender].recv())
                for contender in pipes:
                    delay = statistics.median(delays[contender])
                    bench.results.add(Series(DELAY, "etcd", contender, size), delay, 1e3)
                    cost = min(costs[contender])
                    bench.results.add(Series(SELECT, "etcd", contender, size), cost, 1e9)


def _key(root: str, number: int) -> str:
    return f"{root}/api/{number}"


def _address(number: int, port: int) -> bytes:
    return f"10.0.{number // 250}.{number % 250 + 1}:{port}".encode()


def _serve(pipe: Connection, urls: list[str]) -> None:
    watcher = discovery.Client(urls).watch_service("api")
    watcher.subscribe(lambda change: pipe.send(time.monotonic()))
    while True:
        pipe.recv()
        watcher.select()
        pipe.send(timeit.timeit(watcher.select, number=20_000) / 20_000)
