"""First sync, delay and bursts, at each size."""

import contextlib
import tempfile
import time

import attrs
import trustme

from testbed.etcd import Etcd

from . import worker
from .bench import Bench, contenders, hire
from .registries import Registry, open_registry
from .results import Series, percentile

PAUSE = 0.002  # after a write, before its watcher is asked
TLS, TLS_SIZE = "with TLS: ", 1_000


@attrs.define
class Lane:
    """One contender on a service of its own, so that it has the machine to itself for a write."""

    bench: Bench
    registry: Registry
    size: int
    worker: worker.Worker
    delays: list[float] = attrs.Factory(list)
    prefix: str = ""
    """It tells its measures from those of other set-ups."""

    @property
    def writes(self) -> int:
        fewer = max(1, self.size // 300) if self.registry.kind == "consul" else 1
        return self.bench.scale.writes // fewer

    def note(self, measure: str, value: float | None, scale: float = 1.0) -> None:
        series = Series(self.prefix + measure, self.registry.kind, self.worker.name, self.size)
        self.bench.results.add(series, value, scale)

    def change(self, count: int = 1) -> float | None:
        written = self.registry.change(self.worker.place, self.size, count)
        time.sleep(PAUSE)
        return self.worker.call(worker.delay, written)


def run(bench: Bench) -> None:
    for registry in bench.registries("etcd", "consul", "memory"):
        bench.say(f"{registry.kind}: filling services")
        entrants = [
            (size, contender, registry.new_service(size))
            for size in bench.sizes(registry)
            for contender in contenders(registry)[: 2 if size > 10_000 else None]
        ]
        what = f"{registry.kind}: first sync, delay and burst"
        # This is the longest section by far, so a resumed run keeps its finished rounds too.
        for _ in bench.checkpoint.remaining(f"{what} {number}" for number in bench.rounds(what)):
            with contextlib.ExitStack() as stack:
                lanes = [
                    Lane(bench, registry, size, stack.enter_context(hire(contender, place)))
                    for size, contender, place in entrants
                ]
                for lane in bench.shuffled(lanes):
                    lane.note("first sync, ms", lane.worker.call(worker.sync), 1e3)
                    lane.change()  # its watch is established
                _delays(bench, lanes)
                for lane in bench.shuffled(lanes):
                    _burst(lane)


def over_tls(bench: Bench) -> None:
    """The watchers' link to etcd has TLS. The writer's has none."""
    if not bench.own_kinds("etcd"):
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        authority, ca_file, server = trustme.CA(), f"{folder}/ca.pem", f"{folder}/server.pem"
        authority.cert_pem.write_to_path(ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
        flags = [f"--cert-file={server}", f"--key-file={server}"]
        etcd = stack.enter_context(Etcd(flags=flags, tls=True))
        registry = stack.enter_context(open_registry("etcd", etcd.url))
        lanes = []
        for contender in contenders(registry)[:2]:
            place = attrs.evolve(registry.new_service(TLS_SIZE), url=etcd.tls_url, ca_file=ca_file)
            hired = stack.enter_context(hire(contender, place))
            hired.call(worker.sync)
            lanes.append(lane := Lane(bench, registry, TLS_SIZE, hired, prefix=TLS))
            lane.change()
        for _ in bench.rounds("etcd: delay with TLS"):
            _delays(bench, [attrs.evolve(lane, delays=[]) for lane in lanes])


def _delays(bench: Bench, lanes: list[Lane]) -> None:
    """Write by write, in turns, so that whatever else the machine does hits all alike."""
    before = [lane.worker.call(worker.cpu) for lane in lanes]
    for turn in range(bench.scale.writes):
        for lane in bench.shuffled(lanes):
            if turn < lane.writes and turn == len(lane.delays) and (delay := lane.change()):
                lane.delays.append(delay)
    for lane, start in zip(lanes, before, strict=True):
        if len(lane.delays) < lane.writes:
            lane.note("delay p50, ms", None)
            continue
        lane.note("delay p50, ms", percentile(lane.delays, 0.5), 1e3)
        lane.note("delay p99, ms", percentile(lane.delays, 0.99), 1e3)
        if isinstance(lane.worker, worker.RemoteWorker):  # the others share a process
            used = lane.worker.call(worker.cpu) - start
            lane.note("client CPU per single change, ms", used / lane.writes, 1e3)


def _burst(lane: Lane) -> None:
    events = lane.bench.scale.burst // (20 if lane.registry.kind == "consul" else 1)
    before = lane.worker.call(worker.cpu)
    seconds = lane.change(events)
    used = lane.worker.call(worker.cpu) - before
    lane.note("burst, events/s", seconds and events / seconds)
    lane.note("client CPU per event in a burst, µs", seconds and used / events, 1e6)
