"""How long request threads are held up while a large service churns or resyncs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from discovery._watch import RegistrySource
from discovery.backend import HistoryGone
from discovery.testing._waiting import eventually

from . import worker
from .bench import Bench, hire
from .contender import Discovery
from .results import Series, percentile

THREADS = 4
INTERVAL = 0.002  # between one thread's requests
CHANGES_PER_SECOND = 50


def run(bench: Bench) -> None:
    for registry in bench.registries("etcd", "consul"):
        size, seconds = min(10_000, bench.scale.sizes[-1]), bench.scale.load_seconds / 10
        place = registry.new_service(size)
        for _ in bench.rounds(f"{registry.kind}: request threads at {size} instances", most=3):
            with hire(Discovery, place) as hired, ThreadPoolExecutor(1, "asker") as pool:
                hired.call(worker.sync)
                waits = {"quiet": hired.call(_for_a_while, seconds)}
                churning = pool.submit(hired.call, _for_a_while, seconds)
                while not churning.done():
                    registry.change(place, size)
                    time.sleep(1 / CHANGES_PER_SECOND)
                waits["churn"] = churning.result()
                waits["resync"] = hired.call(_during_a_resync)
            for case, values in waits.items():
                series = Series("request p99, ms", registry.kind, hired.name, case)
                bench.results.add(series, percentile(values, 0.99), 1e3)


def _for_a_while(team: worker.Team, seconds: float) -> list[float]:
    return _requests(team, lambda: time.sleep(seconds))


def _during_a_resync(team: worker.Team) -> list[float]:
    assert isinstance(team[0], Discovery)
    watcher = team[0].watcher

    def resync() -> None:
        source = cast(Any, watcher._watch.get()).loop.source
        assert isinstance(source, RegistrySource) and source._follower
        old = source._follower
        old.end(HistoryGone("as if compacted"))
        eventually(lambda: (new := source._follower) and new is not old and new.stream)
        assert watcher.status.resyncs == 1

    return _requests(team, resync)


def _requests(team: worker.Team, meanwhile: Callable[[], object]) -> list[float]:
    """From when each request was due until its `select()` returned: waits for the GIL count."""
    assert isinstance(team[0], Discovery)
    select, done = team[0].watcher.select, threading.Event()
    select()

    def serve() -> list[float]:
        waits, due = [], time.monotonic()
        while not done.is_set():
            due += INTERVAL
            time.sleep(max(0.0, due - time.monotonic()))
            select()
            waits.append(time.monotonic() - due)
        return waits

    with ThreadPoolExecutor(THREADS, "request") as pool:
        jobs = [pool.submit(serve) for _ in range(THREADS)]
        try:
            meanwhile()
        finally:
            done.set()
        return [wait for job in jobs for wait in job.result()]
