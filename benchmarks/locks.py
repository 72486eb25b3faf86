"""Taking and handing over a lock, beside python-etcd3's lock and a py-consul loop."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any

import consul
import etcd3

import discovery

from .bench import Bench
from .processes import spawned
from .results import Series

ALONE, HANDOVER = "acquire and release, ms", "handover among contenders, ms"
PEERS = {"etcd": "python-etcd3", "consul": "py-consul"}
CONTENDERS, ROUNDS_EACH = 8, 15
HOLD = 0.002  # long enough for the others to be waiting again

Holding = Callable[[], AbstractContextManager[Any]]


def _lock_of(contender: str, url: str, name: str) -> Holding:
    host, _, port = url.partition("://")[2].rpartition(":")
    if contender == "discovery":
        return functools.partial(discovery.Client(url).lock, name)
    if contender == "py-consul":
        return functools.partial(_consul_lock, consul.Consul(host, int(port)), name)
    client = etcd3.client(host, int(port), grpc_options=[("grpc.enable_http_proxy", 0)])
    return functools.partial(_etcd3_lock, client, name)


@contextlib.contextmanager
def _etcd3_lock(client: Any, name: str) -> Iterator[None]:
    lock = client.lock(name, ttl=10)
    lock.acquire(timeout=None)
    yield
    lock.release()


@contextlib.contextmanager
def _consul_lock(client: Any, name: str) -> Iterator[None]:
    """As Consul's guide to leader election has it."""
    session, index = client.session.create(ttl=10), None
    while not client.kv.put(name, "", acquire=session):
        while (found := client.kv.get(name, index=index))[1] and found[1].get("Session"):
            index = found[0]
    yield
    client.kv.put(name, "", release=session)
    client.session.destroy(session)


def run(bench: Bench) -> None:
    for registry in bench.registries("etcd", "consul", own=True):
        with contextlib.ExitStack() as stack:
            teams = {
                contender: [
                    stack.enter_context(spawned(_serve, contender, registry.url))
                    for _ in range(CONTENDERS)
                ]
                for contender in ("discovery", PEERS[registry.kind])
            }
            for team in teams.values():
                _take_turns(team, 2, HOLD)  # this makes the connections
            for _ in bench.rounds(f"{registry.kind}: locks"):
                alone: dict[str, list[float]] = {contender: [] for contender in teams}
                for _ in range(10):
                    for contender in bench.shuffled(list(teams)):
                        alone[contender].append(_take_turns(teams[contender][:1], 20, 0.0))
                for contender in bench.shuffled(list(teams)):
                    series = Series(ALONE, registry.kind, contender, 1)
                    bench.results.add(series, sum(alone[contender]) / 10, 1e3)
                    series = Series(HANDOVER, registry.kind, contender, CONTENDERS)
                    bench.results.add(series, _take_turns(teams[contender], ROUNDS_EACH, HOLD), 1e3)


def _take_turns(team: list[Connection], count: int, hold: float) -> float:
    """The mean time for which nobody is inside, between one holder and the next."""
    for pipe in team:
        pipe.send((count, hold))
    holds = sorted(each for pipe in team for each in pipe.recv())
    inside = sum(left - entered for entered, left in holds)
    return float(holds[-1][1] - holds[0][0] - inside) / (len(holds) - 1)


def _serve(pipe: Connection, contender: str, url: str) -> None:
    holding = _lock_of(contender, url, f"bench-{contender}")
    while True:
        (count, hold), holds = pipe.recv(), []
        for _ in range(count):
            with holding():
                entered = time.monotonic()
                time.sleep(hold)
                holds.append((entered, time.monotonic()))
        pipe.send(holds)
