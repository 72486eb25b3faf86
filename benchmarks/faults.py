"""Which faults each contender notices and survives, and how soon.

Each fault has servers of its own, and all run at once, since they consist of waiting.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import attrs

import discovery
from discovery.testing._waiting import eventually
from discovery.toolkit import Harness
from testbed.cable import Cable
from testbed.cluster import Server
from testbed.meddlers import ConsulMeddler, EtcdMeddler, meddler_for

from . import worker
from .bench import Bench, contenders, hire
from .peers import Etcd3gw, Etcdctl
from .registries import KINDS, Place, Registry, Written, open_registry
from .results import Series

SIZE = 100
PATIENCE = 25.0  # how long a fault lasts, and how long a contender has afterwards
SILENT_PATIENCE = 60.0  # the library's default `audit_interval`


@attrs.frozen
class Fault:
    """`strike` returns what ends the fault, or None if it is over or will never end."""

    name: str
    strike: Callable[[Registry, Cable], Callable[[], object] | None]
    nodes: int = 1


def _drop(registry: Registry, cable: Cable) -> None:
    cable.drop_connections()


def _kill(registry: Registry, cable: Cable) -> Callable[[], object]:
    registry.cluster.kill()
    return lambda: registry.cluster.start()


def _freeze(registry: Registry, cable: Cable) -> Callable[[], object]:
    server = registry.cluster.server
    server.freeze()
    return lambda: server.thaw()


def _swallow(registry: Registry, cable: Cable) -> Callable[[], object]:
    cable.swallow()
    return lambda: cable.mend()


def _lose_quorum(registry: Registry, cable: Cable) -> Callable[[], object]:
    for server in registry.cluster.servers:
        if server is not _behind(cable, registry):
            server.kill()
    return lambda: registry.cluster.start()


def _kill_member(registry: Registry, cable: Cable) -> None:
    _behind(cable, registry).kill()


def _freeze_member(registry: Registry, cable: Cable) -> None:
    _behind(cable, registry).freeze()


def _behind(cable: Cable, registry: Registry) -> Server:
    servers: list[Server] = registry.cluster.servers
    return next(server for server in servers if server.port == cable.upstream[1])


def _restore(registry: Registry, cable: Cable) -> None:
    registry.cluster.restore()


FAULTS = [
    Fault("dropped connection", _drop),
    Fault("server down", _kill),
    Fault("server frozen", _freeze),
    Fault("black hole", _swallow),
    Fault("no quorum", _lose_quorum, nodes=3),
    Fault("failover: member killed", _kill_member, nodes=3),
    Fault("failover: member frozen", _freeze_member, nodes=3),
    Fault("restored backup", _restore),
]


def _mute(proxy: EtcdMeddler | ConsulMeddler) -> None:
    proxy.muted = True


def _lose_event(proxy: EtcdMeddler | ConsulMeddler) -> None:
    if isinstance(proxy, ConsulMeddler):
        proxy.drop_next_event(lasting=False)
    else:
        proxy.drop_next_event()


# These break no connection. They take a proxy that understands the protocol.
SILENT_FAULTS = {"mute stream": _mute, "lost event": _lose_event}


def run(bench: Bench) -> None:
    kinds = bench.own_kinds(*KINDS)
    real = [kind for kind in kinds if kind != "memory"]
    for _ in bench.rounds("faults", most=3):
        trials = [partial(_trial, bench, kind, fault) for kind in real for fault in FAULTS]
        trials += [partial(_silent_trial, bench, kind, f) for kind in real for f in SILENT_FAULTS]
        ready, one_at_a_time = threading.Barrier(len(trials) or 1), threading.Lock()
        with ThreadPoolExecutor(len(trials) + len(KINDS), "fault") as pool:
            jobs = [pool.submit(trial, one_at_a_time, ready) for trial in trials]
            jobs += [pool.submit(_crash, bench, kind) for kind in kinds]
            try:
                for job in jobs:
                    # The trial that broke the barrier has the cause, and is also among the jobs.
                    with contextlib.suppress(threading.BrokenBarrierError):
                        job.result()
            finally:
                ready.abort()


def _trial(
    bench: Bench, kind: str, fault: Fault, setting_up: threading.Lock, ready: threading.Barrier
) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(ready.abort)  # if this fails early, the others must not wait for it
        with setting_up:
            registry = stack.enter_context(open_registry(kind, nodes=fault.nodes))
            cluster, place = registry.cluster, registry.new_service(SIZE)
            if fault.strike is _restore:
                cluster.back_up()
            # In a failover, contenders start on a follower and know of the other members.
            # Otherwise they know only the leader.
            failover, leader = fault.name.startswith("failover"), cluster.leader()
            first, *rest = [*cluster.followers(), leader] if failover else [leader]
            registry.write_through(cluster.servers.index(leader))
            cable = stack.enter_context(Cable(kind, first))
            url = ",".join([cable.url, *(server.address for server in rest)])
            place = attrs.evolve(place, url=url)
            # etcdctl picks an endpoint by itself, so it may not be on the member that fails.
            entrants = [each for each in contenders(registry) if not (failover and each is Etcdctl)]
            hired = [stack.enter_context(hire(each, place)) for each in entrants]
            for each in hired:
                each.call(worker.sync)
            for _ in range(20):  # more than a restored backup will have made up for
                written = registry.change(place, SIZE)
            assert all(each.call(worker.delay, written) for each in hired)
        ready.wait()
        struck_at = time.monotonic()
        if end := fault.strike(registry, cable):
            time.sleep(PATIENCE)
            complaints = [each.call(worker.complained_at) for each in hired]
            end()
        written = eventually(lambda: _try_change(registry, place))
        delays = [each.call(worker.delay, written, PATIENCE) for each in hired]
        if not end:
            complaints = [each.call(worker.complained_at) for each in hired]
        for each, complained_at, delay in zip(hired, complaints, delays, strict=True):
            _note(bench, (kind, each.name, fault.name), complained_at - struck_at, delay)


def _silent_trial(
    bench: Bench, kind: str, fault: str, setting_up: threading.Lock, ready: threading.Barrier
) -> None:
    """Each contender has a proxy of its own. The one for etcd speaks gRPC, and etcd3gw does not."""
    with contextlib.ExitStack() as stack:
        stack.callback(ready.abort)
        with setting_up:
            registry = stack.enter_context(open_registry(kind))
            place, proxies, hired = registry.new_service(SIZE), [], []
            for contender in (each for each in contenders(registry) if each is not Etcd3gw):
                stack.enter_context(proxy := meddler_for(registry.cluster))
                proxies.append(proxy)
                hired.append(
                    stack.enter_context(hire(contender, attrs.evolve(place, url=proxy.url)))
                )
                hired[-1].call(worker.sync)
            written = registry.change(place, SIZE)
            assert all(each.call(worker.delay, written) for each in hired)
        ready.wait()
        for proxy in proxies:
            SILENT_FAULTS[fault](proxy)
        written = registry.change(place, SIZE)
        for each in hired:
            delay = each.call(worker.delay, written, SILENT_PATIENCE)
            noticed = each.call(worker.complained_at) - written.sent_at
            _note(bench, (kind, each.name, fault), noticed, delay)


def _note(bench: Bench, case: tuple[str, str, str], noticed: float, delay: float | None) -> None:
    bench.results.add(Series("noticed after, s", *case), noticed if noticed < math.inf else None)
    bench.results.add(Series("current again after, s", *case), delay)


def _try_change(registry: Registry, place: Place) -> Written | None:
    with contextlib.suppress(discovery.Unavailable):
        return registry.change(place, SIZE)
    return None


def _crash(bench: Bench, kind: str) -> None:
    """The owner stops without a word, right after it has registered."""
    with open_registry(kind) as registry, discovery.Client(registry.url) as client:
        watcher, owner = client.watch_service("crashing"), discovery.Client(registry.url)
        owner.register(discovery.Instance("crashing", "127.0.0.1", 80)).wait_ready(30)
        eventually(watcher.snapshot)
        Harness(owner).crash()
        crashed_at = time.monotonic()
        eventually(lambda: not watcher.snapshot())
        series = Series("crashed instance dropped after, s", kind, "discovery", "ttl=10")
        bench.results.add(series, time.monotonic() - crashed_at)
        owner.close()
