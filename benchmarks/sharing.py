"""A host's workers, watching directly and through a relay."""

import compileall
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from discovery.testing._waiting import eventually
from testbed.cable import CountingCable
from testbed.host import Host

from .bench import Bench
from .registries import Place, Registry
from .results import Series, percentile

SERVICES, INSTANCES, LARGE = 20, 10, 1_000
WORKERS, MANY_WORKERS = 16, 64
DIRECT, SHARED = "direct", "shared"
PAUSE = 0.01  # after a write, before its watcher is asked

CONNECTIONS = "a host's connections to the registry, by workers"
REQUESTS = "a host's requests per second while idle, by workers"
IDLE = "a host's idle CPU by workers, % of a core"
CHANGE = "a host's CPU per change to 1,000 instances by workers, ms"
DELAY = "write to listener by workers, p50, ms"
BOOT = "a new worker has 20 services, from Client(), ms"
WARM_BOOT = "a new worker has 20 services, from their first use, ms"
MEMORY = "a host's memory by workers, PSS, MiB"
SELECT = "select() in a worker, ns"


class WebWorker:
    def __init__(self, stack: contextlib.ExitStack, url: str, share: str) -> None:
        command = [sys.executable, str(Path(__file__).with_name("web_worker.py")), url, share]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        )
        stack.callback(self.process.kill)

    def call(self, *request: str) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        return json.loads(self.process.stdout.readline())


class Machine:
    """Workers that each watch all of `services`, and their relay if they have one."""

    def __init__(
        self, stack: contextlib.ExitStack, url: str, way: str, count: int, services: Sequence[str]
    ) -> None:
        self.way = way
        self._host = stack.enter_context(Host())
        self._url, self._services = url, services
        self.workers = [self.boot(stack)[0] for _ in range(count)]
        eventually(lambda: all(each.call("ways") == [way == SHARED] for each in self.workers))
        self._relays = self._host.relays

    def boot(self, stack: contextlib.ExitStack) -> tuple[WebWorker, list[float]]:
        worker = WebWorker(stack, self._url, str(self._host.folder) * (self.way == SHARED))
        return worker, worker.call("watch", *self._services)

    @property
    def processes(self) -> list[psutil.Process]:
        return [*(psutil.Process(each.process.pid) for each in self.workers), *self._relays]

    def cpu(self) -> float:
        relays = sum(sum(relay.cpu_times()[:2]) for relay in self._relays)
        return relays + float(sum(worker.call("cpu") for worker in self.workers))


class Section:
    def __init__(self, bench: Bench, registry: Registry) -> None:
        self._bench, self._registry = bench, registry
        self._places = [registry.new_service(INSTANCES) for _ in range(SERVICES)]
        self._large = registry.new_service(LARGE)

    def footprint(self, way: str) -> None:
        """One host at a time, or they would share the pages of their libraries."""
        with self._machines([(way, WORKERS, self._registry.url)]) as (machine,):
            pss = sum(process.memory_full_info().pss for process in machine.processes)
            self._note(MEMORY, machine, pss / 2**20)
            boots = []
            for _ in range(5):
                with contextlib.ExitStack() as stack:
                    boots.append(machine.boot(stack)[1])
            for measure, seconds in zip((BOOT, WARM_BOOT), zip(*boots, strict=True), strict=True):
                self._note(measure, machine, 1e3 * percentile(seconds, 0.5))
            for worker in machine.workers:
                worker.call("listen", self._large.service)
            writes, before = self._bench.scale.writes // 5, machine.cpu()
            for _ in range(writes):
                self._delay(machine, self._large, LARGE)
            self._note(CHANGE, machine, 1e3 * (machine.cpu() - before) / writes)

    def idle(self) -> None:
        """All hosts at once, each through a link that counts. The full window holds the audits."""
        hosts = [(DIRECT, 1), (DIRECT, WORKERS), (SHARED, WORKERS), (SHARED, MANY_WORKERS)]
        registry, seconds = self._registry, self._bench.scale.idle_seconds
        with contextlib.ExitStack() as stack:
            cables = [
                stack.enter_context(CountingCable(registry.kind, registry.cluster.server))
                for _ in hosts
            ]
            wanted = [(*host, cable.url) for host, cable in zip(hosts, cables, strict=True)]
            pairs = list(zip(stack.enter_context(self._machines(wanted)), cables, strict=True))
            time.sleep(min(seconds, 60))  # so that the window holds an audit of every watch
            before = [(machine.cpu(), cable.requests) for machine, cable in pairs]
            started = time.monotonic()
            time.sleep(seconds)
            after = [(machine.cpu(), cable.requests) for machine, cable in pairs]
            seconds = time.monotonic() - started
            for (machine, _), old, new in zip(pairs, before, after, strict=True):
                self._note(IDLE, machine, 100 * (new[0] - old[0]) / seconds)
                self._note(REQUESTS, machine, (new[1] - old[1]) / seconds)
                sockets = sum(len(each.net_connections("tcp")) for each in machine.processes)
                self._note(CONNECTIONS, machine, sockets)

    def speed(self) -> None:
        """Write by write, in turns, each to a service that only one worker watches."""
        places = {way: self._registry.new_service(INSTANCES) for way in (DIRECT, SHARED)}
        with self._machines([(way, 1, self._registry.url) for way in places]) as machines:
            delays: dict[Machine, list[float]] = {machine: [] for machine in machines}
            selects: dict[Machine, list[float]] = {machine: [] for machine in machines}
            for machine in machines:
                machine.workers[0].call("listen", places[machine.way].service)
            for turn in range(self._bench.scale.writes):
                for machine in self._bench.shuffled(machines):
                    service = (place := places[machine.way]).service
                    delays[machine].append(self._delay(machine, place, INSTANCES))
                    if turn % 20 == 0:
                        selects[machine].append(machine.workers[0].call("select", service))
            for machine in machines:
                self._note(DELAY, machine, 1e3 * percentile(delays[machine], 0.5))
                self._note(SELECT, machine, 1e9 * min(selects[machine]))

    @contextlib.contextmanager
    def _machines(self, wanted: Sequence[tuple[str, int, str]]) -> Iterator[list[Machine]]:
        services = [place.service for place in self._places]
        query = f"?root={self._large.root}" * (self._registry.kind == "etcd")
        with contextlib.ExitStack() as stack:
            yield [Machine(stack, url + query, way, count, services) for way, count, url in wanted]

    def _delay(self, machine: Machine, place: Place, size: int) -> float:
        written = self._registry.change(place, size)
        time.sleep(PAUSE)
        return float(max(worker.call("heard") for worker in machine.workers)) - written.sent_at

    def _note(self, measure: str, machine: Machine, value: float) -> None:
        series = Series(measure, self._registry.kind, machine.way, len(machine.workers))
        self._bench.results.add(series, value)


def run(bench: Bench) -> None:
    for package in ("discovery", "backends"):  # as an install does, and as the peers have been
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    for registry in bench.registries("etcd", "consul", own=True):
        section = Section(bench, registry)
        for _ in bench.rounds(f"{registry.kind}: a host's workers", most=3):
            for way in bench.shuffled([DIRECT, SHARED]):
                section.footprint(way)
            section.speed()
        bench.say(f"{registry.kind}: idle hosts")
        section.idle()
