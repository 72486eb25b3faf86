"""Choosing an instance, beside a tuple under a lock and beside uhashring."""

import threading
import time
import timeit
from collections.abc import Callable, Sequence

import uhashring

from discovery import Balancer, ServiceWatcher
from discovery.testing import MemoryRegistry

from .bench import Bench
from .registries import host_of
from .results import Series

RING_SIZE = 1_000
KEYS = [f"user-{n}" for n in range(20_000)]
UPDATES = 10
HOT_KEY = "select(key=) with one key, µs"
AFTER_CHANGE = "the first select() after a change, ms"


class LockedTuple:
    """The least that a round robin of one's own would do."""

    def __init__(self, items: Sequence[object]) -> None:
        self._items, self._turn, self._lock = tuple(items), 0, threading.Lock()

    def select(self) -> object:
        with self._lock:
            self._turn += 1
            return self._items[self._turn % len(self._items)]


def run(bench: Bench) -> None:
    """These need no server and no second thread, so the contenders take turns in one process."""
    bench.say("select()")
    for size in bench.scale.sizes:
        with MemoryRegistry() as registry:
            even, weighted = _services(registry, size, even=1, weighted=3)
            pickers = {
                "discovery": even,
                "discovery, unequal weights": weighted,
                "a tuple under a lock": LockedTuple(range(size)),
            }
            for _ in range(bench.scale.rounds):
                for name, picker in bench.shuffled(list(pickers.items())):
                    timer = timeit.Timer("picker.select()", globals={"picker": picker})
                    best = min(timer.repeat(5, 20_000)) / 20_000
                    bench.results.add(Series("select(), ns", "any", name, size), best, 1e9)
            if size == bench.scale.sizes[-1]:
                _after_changes(bench, registry, even, size)
    for _ in bench.rounds("consistent hashing"):
        _hashing(bench)


def _after_changes(
    bench: Bench, registry: MemoryRegistry, watcher: ServiceWatcher, size: int
) -> None:
    plain, hashing = Balancer(watcher), Balancer(watcher)
    for key in KEYS[:5_000]:  # this builds every ring
        hashing.select(key)
    calls: dict[str, Callable[[], object]] = {
        "discovery": plain.select,
        "discovery, by key": lambda: hashing.select("k"),
    }
    for turn in range(-1, bench.scale.rounds):
        registry.add("even", f"{host_of(size + 1 + turn)}:80")
        for name, call in bench.shuffled(list(calls.items())):
            seconds = timeit.timeit(call, number=1)
            if turn >= 0:
                bench.results.add(Series(AFTER_CHANGE, "any", name, size), seconds, 1e3)


def _services(registry: MemoryRegistry, size: int, **weights: int) -> list[ServiceWatcher]:
    """All are filled before any is watched, since each `add` waits for the running watchers."""
    for name, heaviest in weights.items():
        for number in range(size):
            registry.add(name, f"{host_of(number)}:80", weight=1 + number % heaviest)
    watchers = list(map(registry.client().watch_service, weights))
    for watcher in watchers:
        watcher.wait_ready(60)
    return watchers


def _hashing(bench: Bench) -> None:
    def note(measure: str, contender: str, value: float) -> None:
        bench.results.add(Series(measure, "any", contender, RING_SIZE), value)

    with MemoryRegistry() as registry:
        (watcher,) = _services(registry, RING_SIZE, api=1)
        ring = uhashring.HashRing([instance.address for instance in watcher.snapshot().values()])
        lookups: dict[str, Callable[[], object]] = {
            "discovery": lambda: [watcher.select(key=key) for key in KEYS],
            "uhashring": lambda: [ring.get_node(key) for key in KEYS],
        }
        for name, look_up in bench.shuffled(list(lookups.items())):
            best = min(timeit.repeat(look_up, number=1, repeat=4))
            note("select(key=), µs", name, best / len(KEYS) * 1e6)

        timers = {
            "discovery": timeit.Timer("api.select(key='hot')", globals={"api": watcher}),
            "uhashring": timeit.Timer("ring.get_node('hot')", globals={"ring": ring}),
        }
        for name, timer in bench.shuffled(list(timers.items())):
            note(HOT_KEY, name, min(timer.repeat(8, 5_000)) / 5_000 * 1e6)

        # From the changed membership to the first answer by it, with every ring in use.
        ours, theirs = [], []
        for number in range(RING_SIZE, RING_SIZE + UPDATES):
            address = f"{host_of(number)}:80"
            registry.add("api", address)
            started = time.perf_counter()
            watcher.select(key="k")
            ours.append(time.perf_counter() - started)
            assert len(watcher.snapshot()) == number + 1
            started = time.perf_counter()
            ring.add_node(address)
            ring.get_node("k")
            theirs.append(time.perf_counter() - started)
        note("ring update, ms", "discovery", sum(ours) / UPDATES * 1e3)
        note("ring update, ms", "uhashring", sum(theirs) / UPDATES * 1e3)
