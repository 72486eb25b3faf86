"""How long a resume and a resync take, from the moment at which a contender could start."""

import contextlib
import time
from collections.abc import Iterator

import attrs

from testbed.cable import Cable

from . import worker
from .bench import Bench, contenders, hire
from .contender import Contender
from .registries import Place, Registry
from .results import Series

MISSED = 10  # changes


def run(bench: Bench) -> None:
    for registry in bench.registries("etcd", "consul", "memory", own=True):
        places = {size: registry.new_service(size) for size in bench.sizes(registry)}
        # Consul keeps no history, so its every resume is a resync.
        cases = [
            (size, contender, compact)
            for size in places
            for contender in contenders(registry)[:2]
            for compact in (False, True)[: 1 if registry.kind == "consul" else 2]
        ]
        for _ in bench.rounds(f"{registry.kind}: resume and resync", most=3):
            for size, contender, compact in bench.shuffled(cases):
                seconds = _recover(registry, contender, places[size], size, compact=compact)
                measure = "resync, ms" if compact else "resume, ms"
                series = Series(measure, registry.kind, contender.name, size)
                bench.results.add(series, seconds, 1e3)


def _recover(
    registry: Registry, contender: type[Contender], place: Place, size: int, *, compact: bool
) -> float | None:
    with contextlib.ExitStack() as stack:
        cable = None
        if registry.cluster:
            cable = stack.enter_context(Cable(registry.kind, registry.cluster.server))
            place = attrs.evolve(place, url=cable.url)
        hired = stack.enter_context(hire(contender, place))
        hired.call(worker.sync)
        hired.call(worker.delay, registry.change(place, size))
        with _cut_off(registry, hired, cable):
            for _ in range(MISSED):
                written = registry.change(place, size)
            if compact:
                (registry.cluster or registry.connection.store).compact()
            written = attrs.evolve(written, sent_at=time.monotonic())
        return hired.call(worker.delay, written)


@contextlib.contextmanager
def _cut_off(registry: Registry, hired: worker.Worker, cable: Cable | None) -> Iterator[None]:
    if cable and isinstance(hired, worker.RemoteWorker):
        with hired.paused():
            cable.drop_connections()
            yield
    else:
        with registry.connection.store.changed:
            registry.connection.store.stop()
            registry.connection.store.start()
            yield
