"""What watchers cost the server and their own process: with changes, and without."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

from discovery.testing._waiting import repeating

from . import worker
from .bench import Bench, contenders, hire
from .contender import Discovery
from .registries import Registry
from .results import Series, percentile

SIZE = 100
UNRELATED_PER_SECOND = 20
_FEWER = {"etcd": {10_000: 10}, "consul": {1_000: 4, 10_000: 40}}


def fan_out(bench: Bench) -> None:
    """Each watcher has a client and a connection of its own, as it would in a worker."""
    for registry in bench.registries("etcd", "consul", "memory"):
        place = registry.new_service(SIZE)
        cases = [(n, each) for n in bench.scale.watchers for each in contenders(registry)[:2]]
        for _ in bench.rounds(f"{registry.kind}: many watchers", most=3):
            for watchers, contender in bench.shuffled(cases):
                writes = max(
                    10, bench.scale.writes * (3 if registry.kind == "etcd" else 1) // watchers
                )
                with hire(contender, place, watchers) as hired:
                    hired.call(worker.sync)
                    hired.call(worker.delay, registry.change(place, SIZE))
                    before = registry.server_cpu()
                    delays = [
                        hired.call(worker.delay, registry.change(place, SIZE))
                        for _ in range(writes)
                    ]
                    after = registry.server_cpu()
                series = Series(
                    "delay to the last watcher, ms", registry.kind, hired.name, watchers
                )
                heard = [delay for delay in delays if delay]
                p50 = percentile(heard, 0.5) if len(heard) == writes else None
                bench.results.add(series, p50, 1e3)
                if before and after:
                    series = series._replace(measure="server CPU per change, ms")
                    bench.results.add(series, (after - before) / writes, 1e3)


def proofs(bench: Bench) -> None:
    """Watchers of a quiet service while other things are written: the worst case for the proofs.

    To etcd all writes are alike. On Consul only the catalog's matter, so both kinds are measured,
    and the figures include blocking queries that run out and send everything again.
    """
    for registry in bench.registries("etcd", "consul", own=True):
        measure = "server CPU for one quiet watcher, % of a core"
        with writing_elsewhere(registry.write_elsewhere):
            _measure_proofs(bench, registry, measure)
        if registry.kind == "consul":
            with writing_elsewhere(functools.partial(registry.change, registry.new_service(1), 1)):
                _measure_proofs(bench, registry, measure.replace(",", " in a busy catalog,"))


def _measure_proofs(bench: Bench, registry: Registry, measure: str) -> None:
    seconds = bench.scale.load_seconds
    places = {size: registry.new_service(size) for size in bench.sizes(registry) if size <= 10_000}
    time.sleep(seconds)  # until the server is done with what was written, and with old queries
    alone = _server_load(registry, seconds / 2)
    for size, place in places.items():
        # Many more watchers of a large service do not fit on a small machine beside their server.
        watchers = max(1, bench.scale.watchers[-1] // _FEWER[registry.kind].get(size, 1))
        bench.say(f"{registry.kind}: proofs for {watchers} watchers of {size} instances")
        with hire(Discovery, place, watchers) as hired:
            hired.call(worker.sync)
            time.sleep(seconds)
            loads = [_server_load(registry, seconds) for _ in bench.rounds("measuring", 2)]
        for load in loads:
            series = Series(measure, registry.kind, hired.name, size)
            bench.results.add(series, (load - alone) / watchers, 100)


def _server_load(registry: Registry, seconds: float) -> float:
    before = registry.server_cpu() or 0.0
    time.sleep(seconds)
    return ((registry.server_cpu() or 0.0) - before) / seconds


@contextlib.contextmanager
def writing_elsewhere(write: Callable[[], object]) -> Iterator[None]:
    with repeating(lambda _: write(), 1 / UNRELATED_PER_SECOND, math.inf):
        yield
