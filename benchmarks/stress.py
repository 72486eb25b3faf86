"""Whether a healthy registry reads LIVE to a busy or distant client."""

import contextlib
import math
import threading
import time
from typing import NamedTuple

import attrs

import discovery
from discovery.testing._waiting import repeating
from testbed.cable import Cable

from . import worker
from .bench import Bench, hire
from .contender import Discovery
from .load import writing_elsewhere
from .registries import Registry, open_registry
from .results import Series

MEASURE = "readings that are STALE, %"
BOTH = ("etcd", "consul")


class SetUp(NamedTuple):
    name: str
    kinds: tuple[str, ...]
    watches: int
    round_trip: float = 0.0
    rate: float | None = None
    ttl: float = 3.0
    unrelated_writes: bool = True
    busy_catalog: bool = False
    """Whether those writes change another service, and not a key."""
    busy_threads: int = 0
    processes: int = 1
    beside: int = 0
    """The size of one more service, which changes every 3 s."""
    connections: int = 2000
    seconds: float = 20.0


SET_UPS = [
    SetUp("100 watches, 40 ms away", BOTH, 100, 0.04),
    SetUp("500 watches, 10 ms away", BOTH, 500, 0.01),
    SetUp("500 watches, 10 ms away, in a busy catalog", ("consul",), 500, 0.01, busy_catalog=True),
    SetUp("500 watches, 40 ms away, default ttl", BOTH, 500, 0.04, ttl=10, seconds=70),
    SetUp("50 watches beside 4 CPU-bound threads", BOTH, 50, busy_threads=4),
    SetUp("1 instance beside 10,000 that change, at 2 MB/s", BOTH, 1, rate=2e6, beside=10_000),
    SetUp(
        "5 processes of 30 watches, all defaults, idle",
        ("consul",),
        30,
        ttl=10,
        unrelated_writes=False,
        processes=5,
        connections=200,
        seconds=130,  # two audits of each watch
    ),
]


def run(bench: Bench) -> None:
    for set_up in SET_UPS:
        for kind in bench.own_kinds(*set_up.kinds):
            bench.say(f"{kind}: {set_up.name}")
            with open_registry(kind, connections=set_up.connections) as registry:
                _measure(bench, registry, set_up)


def _measure(bench: Bench, registry: Registry, set_up: SetUp) -> None:
    places = [registry.new_service(1) for _ in range(set_up.watches)]
    with contextlib.ExitStack() as stack:
        url = registry.url
        if set_up.round_trip or set_up.rate:
            cable = stack.enter_context(Cable(registry.kind, registry.cluster.server))
            cable.slow(set_up.round_trip, set_up.rate)
            url = cable.url
        if set_up.beside:
            places.append(large := registry.new_service(set_up.beside))
            stack.enter_context(repeating(lambda _: registry.change(large, 100), 3, math.inf))
        elif set_up.busy_catalog:
            other = registry.new_service(1)
            stack.enter_context(writing_elsewhere(lambda: registry.change(other, 1)))
        elif set_up.unrelated_writes:
            stack.enter_context(writing_elsewhere(registry.write_elsewhere))
        place = attrs.evolve(places[0], url=f"{url}?ttl={set_up.ttl}")
        hired = [stack.enter_context(hire(Discovery, place)) for _ in range(set_up.processes)]
        for each in hired:
            each.call(_watch, [place.service for place in places])
        before = registry.server_cpu() or 0.0
        for each in hired:
            each.call(_begin_reading, set_up.busy_threads)
        time.sleep(set_up.seconds)
        stale, total, threads = zip(*(each.call(_end_reading) for each in hired), strict=True)
        load = ((registry.server_cpu() or 0.0) - before) / set_up.seconds
    series = Series(MEASURE, registry.kind, "discovery", set_up.name)
    bench.results.add(series, sum(stale) / sum(total), 100)
    bench.results.add(series._replace(measure="threads beside the watches, most"), max(threads))
    bench.results.add(series._replace(measure="server CPU under stress, % of a core"), load, 100)


# In the worker's process

_running = contextlib.ExitStack()
_readings: list[list[tuple[int, int, int]]] = []


def _client(team: worker.Team) -> discovery.Client:
    assert isinstance(team[0], Discovery)
    return team[0].client


def _watch(team: worker.Team, services: list[str]) -> None:
    watchers = [_client(team).watch_service(service) for service in services]
    for watcher in watchers:
        _ = watcher.status  # all start at once, as in a gunicorn worker
    for watcher in watchers:
        watcher.wait_ready(60)
    time.sleep(1)


def _begin_reading(team: worker.Team, busy_threads: int) -> None:
    watchers = list(_client(team).watchers.values())

    def read(_: int) -> tuple[int, int, int]:
        stale = sum(watcher.status.state is not discovery.State.LIVE for watcher in watchers)
        ours = sum(thread.name.startswith("discovery-") for thread in threading.enumerate())
        return stale, len(watchers), ours - len(watchers)

    _readings.append(_running.enter_context(repeating(read, 0.1, math.inf)))
    for _ in range(busy_threads):
        _running.enter_context(repeating(lambda _: _spin(), 0, math.inf))


def _spin() -> None:
    until = time.monotonic() + 1
    while time.monotonic() < until:
        pass


def _end_reading(team: worker.Team) -> tuple[int, int, int]:
    _running.close()
    stale, total, threads = zip(*_readings.pop(), strict=True)
    return sum(stale), sum(total), max(threads)
