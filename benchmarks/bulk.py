"""Many registrations in one client: how soon they appear, return after a wipe, and go."""

import contextlib
import time

import discovery
from discovery.backend import Service
from testbed.cable import Cable

from .bench import Bench
from .registries import Registry, open_registry
from .results import Series

TTL = 3.0
ROUND_TRIP = 0.04
SIZES = {"etcd": (200, 2_000, 5_000), "consul": (30, 100, 500)}
PATIENCE = 60.0


def run(bench: Bench) -> None:
    for kind in bench.own_kinds(*SIZES):
        for size in SIZES[kind]:
            for _ in bench.rounds(f"{kind}: {size} registrations", most=3):
                with open_registry(kind) as registry:
                    _measure(bench, registry, size)


def _measure(bench: Bench, registry: Registry, size: int) -> None:
    def add(measure: str, value: float | None) -> None:
        bench.results.add(Series(measure, registry.kind, "discovery", size), value)

    with Cable(registry.kind, registry.cluster.server) as cable:
        cable.slow(ROUND_TRIP)
        with discovery.Client(cable.url, ttl=TTL) as client:
            for port in range(1, size + 1):
                client.register(discovery.Instance("web", "127.0.0.1", port))
            add("registrations all listed after, s", _until_listed(registry, size))
            registry.cluster.wipe()
            registry.write_through(0)
            add("registrations all back after a wipe, s", _until_listed(registry, size))
            started = time.monotonic()
            client.close()
            add("close() with registrations, s", time.monotonic() - started)
            add("registrations left after close()", _listed(registry))


def _listed(registry: Registry) -> int:
    return len(registry.connection.read(Service("web")).entries)


def _until_listed(registry: Registry, size: int) -> float | None:
    started = time.monotonic()
    while time.monotonic() - started < PATIENCE:
        with contextlib.suppress(discovery.Unavailable):
            if _listed(registry) == size:
                return time.monotonic() - started
        time.sleep(0.1)
    return None
