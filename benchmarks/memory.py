"""Memory: for each instance, and over a long run of replacements."""

import gc
import time
import tracemalloc

import psutil

from . import worker
from .bench import Bench, hire
from .contender import Discovery
from .registries import Place, Registry
from .results import Series

CHURNING = 1_000  # instances


def run(bench: Bench) -> None:
    for registry in bench.registries("etcd", "consul"):
        size = min(10_000, bench.scale.sizes[-1])
        tiny, large = registry.new_service(1), registry.new_service(size)
        for _ in bench.rounds(f"{registry.kind}: memory", most=3):
            for measure, gauge in (("heap", _heap), ("resident", _resident)):
                with hire(Discovery, tiny) as hired:
                    hired.call(worker.sync)  # so that threads and connections are not counted
                    before = hired.call(gauge)
                    revision = hired.call(_route_by, large.service, 0)
                    for _ in range(3):
                        registry.change(large, size)
                        revision = hired.call(_route_by, large.service, revision)
                    used = hired.call(gauge) - before
                series = Series(f"{measure} bytes per instance", registry.kind, hired.name, size)
                bench.results.add(series, used / size)
        if registry.kind == "etcd" and registry.cluster:
            bench.say(f"etcd: memory over {bench.scale.events:,} events")
            _replace_all_along(bench, registry, registry.new_service(CHURNING))


def _replace_all_along(bench: Bench, registry: Registry, place: Place) -> None:
    """Every instance that comes has a new id and address, so whatever is kept by either shows."""
    with hire(Discovery, place) as hired:
        hired.call(worker.sync)
        events, oldest = 0, 0
        for tenth in range(1, 11):
            while events < bench.scale.events * tenth // 10:
                gone = dict.fromkeys(range(oldest, oldest + CHURNING))
                oldest, events = oldest + CHURNING, events + 2 * CHURNING
                new = dict.fromkeys(range(oldest, oldest + CHURNING), 80)
                for send in registry.prepare(place, new | gone):
                    send()
                hired.call(_route_by, place.service, 0)
            if tenth in (1, 5, 10):
                series = Series("resident MiB after so many events", "etcd", hired.name, events)
                bench.results.add(series, hired.call(_resident), 2**-20)


def _route_by(team: worker.Team, service: str, after: int) -> int:
    """Wait for a snapshot that is newer than the revision `after`, and select from it."""
    assert isinstance(team[0], Discovery)
    watcher = team[0].client.watch_service(service)
    revision = next(c.snapshot.revision for c in watcher.changes() if c.snapshot.revision > after)
    watcher.select()
    return revision


def _heap(team: worker.Team) -> int:
    """What Python's objects have taken since the first call."""
    time.sleep(0.5)  # until the watch is waiting again
    tracemalloc.start()
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def _resident(team: worker.Team) -> int:
    """This includes what the allocator keeps of buffers that were freed."""
    time.sleep(0.5)
    gc.collect()
    return psutil.Process().memory_info().rss
