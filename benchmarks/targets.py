"""What the library sets out to reach. A ratio is taken within each round."""

from typing import NamedTuple

from . import calls, idle, keys, kubernetes, locks, routing, sharing, speed, union, unwell
from .results import Results, Series
from .stress import MEASURE, SET_UPS

SIZES = (100, 1_000, 10_000, 100_000)


class Target(NamedTuple):
    what: str
    limit: float
    ours: Series
    over: Series | None = None
    """What `ours` is divided by. Without it, the limit is in the measure's own unit."""

    def values(self, results: Results) -> list[float | None]:
        """Empty if the run did not measure it, and None for a round that we did not finish."""
        ours = results.samples.get(self.ours, [])
        if self.over is None:
            return ours
        theirs = results.samples.get(self.over, [])
        return [a and a / b for a, b in zip(ours, theirs, strict=False) if b]


def _ours(measure: str, backend: str, case: int) -> Series:
    return Series(measure, backend, "discovery", case)


def _beside(peer: str, what: str, limit: float, ours: Series) -> Target:
    return Target(f"{what}, over {peer}", limit, ours, ours._replace(contender=peer))


def _shared(what: str, limit: float, measure: str, kind: str, ours: int, theirs: int) -> Target:
    return Target(
        f"{kind}: {what}, {ours} shared over {theirs} direct",
        limit,
        Series(measure, kind, sharing.SHARED, ours),
        Series(measure, kind, sharing.DIRECT, theirs),
    )


_DELAY, _SYNC = "delay p50, ms", "first sync, ms"
_BURST, _CHANGE = "client CPU per event in a burst, µs", "client CPU per single change, ms"
_BARE = {"etcd": "python-etcd3", "consul": "py-consul"}
_GROWTH = "resident MiB after so many events"

TARGETS = [
    _beside("python-etcd3", "etcd delay, 1,000 instances", 1.1, _ours(_DELAY, "etcd", 1_000)),
    _beside("python-etcd3", "etcd delay with TLS", 1.1, _ours(speed.TLS + _DELAY, "etcd", 1_000)),
    Target(
        "etcd delay at 100,000 instances, over that at 100",
        1.3,
        _ours(_DELAY, "etcd", 100_000),
        _ours(_DELAY, "etcd", 100),
    ),
    _beside("python-etcd3", "etcd CPU per event in a burst", 0.8, _ours(_BURST, "etcd", 1_000)),
    _beside("py-consul", "Consul delay, 1,000 instances", 0.5, _ours(_DELAY, "consul", 1_000)),
    _beside("py-consul", "Consul client CPU per change", 0.25, _ours(_CHANGE, "consul", 1_000)),
    *(
        _beside(peer, f"{kind} first sync, 10,000 instances", 1.0, _ours(_SYNC, kind, 10_000))
        for kind, peer in _BARE.items()
    ),
    *(
        _beside("a tuple under a lock", f"select(), {n:,}", 2.0, _ours("select(), ns", "any", n))
        for n in SIZES
    ),
    *(
        Target(
            f"select() with unequal weights, {n:,}, over the same",
            2.0,
            Series("select(), ns", "any", "discovery, unequal weights", n),
            Series("select(), ns", "any", "a tuple under a lock", n),
        )
        for n in SIZES
    ),
    _beside("uhashring", "select(key=), 1,000", 1.0, _ours("select(key=), µs", "any", 1_000)),
    _beside("uhashring", "select(key=) with one key", 0.9, _ours(routing.HOT_KEY, "any", 1_000)),
    Target(
        "select(key=) after a change to 100,000, over select()",
        2.0,
        Series(routing.AFTER_CHANGE, "any", "discovery, by key", 100_000),
        _ours(routing.AFTER_CHANGE, "any", 100_000),
    ),
    _beside("uhashring", "ring update", 0.1, _ours("ring update, ms", "any", 1_000)),
    *(
        _beside(idle.RELEASE, f"{kind}: {what}", limit, _ours(measure, kind, idle.WATCHES))
        for kind, what, limit, measure in [
            ("etcd", "CPU of 50 idle watches", 0.5, idle.CPU),
            ("consul", "CPU of 50 idle watches", 0.8, idle.CPU),
            ("etcd", "a worker's resident memory", 0.8, idle.MEMORY),
        ]
    ),
    Target(
        "etcd: the first change after a quorum returns, s",
        1,
        Series("current again after, s", "etcd", "discovery", "no quorum"),
    ),
    *(
        Target(
            f"{kind}: {memory} bytes per instance",
            1024,
            _ours(f"{memory} bytes per instance", kind, 10_000),
        )
        for memory in ("heap", "resident")
        for kind in _BARE
    ),
    Target(
        "memory after 1,000,000 events, over that after 100,000",
        1.05,
        _ours(_GROWTH, "etcd", 1_000_000),
        _ours(_GROWTH, "etcd", 100_000),
    ),
    *(
        Target(f"{kind}: % STALE, {each.name}", 0, Series(MEASURE, kind, "discovery", each.name))
        for each in SET_UPS
        for kind in each.kinds
    ),
    *(
        _beside(
            calls.PLAIN,
            f"{library}: CPU per request, {n} instances",
            limit,
            _ours(calls.HTTP, library, n),
        )
        for library, limit in [("requests", 1.1), ("httpx", 1.15)]
        for n in calls.SIZES
    ),
    _beside(calls.PLAIN, "a unary gRPC call", 1.15, _ours(calls.GRPC, "grpc", 3)),
    *(
        Target(f"{who}: {each.name}", each.limit, Series(unwell.MEASURE, "any", who, each.name))
        for who in unwell.OURS
        for each in unwell.SCENARIOS
    ),
    *(
        _beside(peer, f"{kind}: {what}", limit, _ours(measure, kind, contenders))
        for what, limit, measure, contenders in [
            ("acquire and release", 1.0, locks.ALONE, 1),
            ("handover among 8", 1.0, locks.HANDOVER, locks.CONTENDERS),
        ]
        for kind, peer in locks.PEERS.items()
    ),
    *(
        _beside(peer, f"Kubernetes: {what}, {size} endpoints", limit, ours)
        for size in kubernetes.SIZES
        for what, limit, measure, peer in [
            ("delay", 1.0, kubernetes.DELAY, kubernetes.OFFICIAL),
            ("delay", 1.0, kubernetes.DELAY, kubernetes.LIGHTKUBE),
            ("CPU per event", 0.25, kubernetes.CPU, kubernetes.OFFICIAL),
        ]
        for ours in [_ours(measure, "kubernetes", size)]
    ),
    _beside(
        kubernetes.OFFICIAL, "Kubernetes: import", 0.25, _ours(kubernetes.IMPORT, "kubernetes", 1)
    ),
    *(
        _beside(union.SINGLE, f"a union of {size:,}: {what}", limit, _ours(measure, "etcd", size))
        for size in union.SIZES
        for what, limit, measure in [("delay", 1.15, union.DELAY), ("select()", 1.05, union.SELECT)]
    ),
    _beside(keys.PLAIN, "config.value", 1.5, _ours(keys.READ, "any", 1)),
    *(
        _beside(peer, f"{kind}: an uncontended update", 1.1, _ours(keys.UPDATE, kind, 1))
        for kind, peer in locks.PEERS.items()
    ),
    *(
        _shared(what, limit, measure, kind, ours, theirs)
        for what, limit, measure, kinds, ours, theirs in [
            ("connections", 1.25, sharing.CONNECTIONS, _BARE, 16, 1),
            ("connections", 1.25, sharing.CONNECTIONS, _BARE, 64, 1),
            ("requests", 1.25, sharing.REQUESTS, _BARE, 16, 1),
            ("requests", 1.25, sharing.REQUESTS, _BARE, 64, 1),
            ("idle CPU", 0.25, sharing.IDLE, _BARE, 16, 16),
            ("CPU per change", 0.3, sharing.CHANGE, ["consul"], 16, 16),
            ("write to listener", 1.3, sharing.DELAY, _BARE, 1, 1),
            ("a new worker", 0.2, sharing.BOOT, _BARE, 16, 16),
            ("memory", 0.85, sharing.MEMORY, ["etcd"], 16, 16),
            ("select()", 1.05, sharing.SELECT, _BARE, 1, 1),
        ]
        for kind in kinds
    ),
]
