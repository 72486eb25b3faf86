"""First sync, delay and bursts, at each size."""

import contextlib
import time

import attrs

from . import worker
from .bench import Bench, contenders, hire
from .registries import Registry
from .results import Series, percentile

PAUSE = 0.002  # after a write, before its watcher is asked


@attrs.define
class Lane:
    """One contender on a service of its own, so that it has the machine to itself for a write."""

    bench: Bench
    registry: Registry
    size: int
    worker: worker.Worker
    delays: list[float] = attrs.Factory(list)

    @property
    def writes(self) -> int:
        fewer = max(1, self.size // 300) if self.registry.kind == "consul" else 1
        return self.bench.scale.writes // fewer

    def note(self, measure: str, value: float | None, scale: float = 1.0) -> None:
        series = Series(measure, self.registry.kind, self.worker.name, self.size)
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
