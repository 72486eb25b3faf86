"""What a worker with many quiet watches costs, beside the last release."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from .bench import Bench
from .checkpoint import ROOT
from .registries import Place
from .results import Series

CPU, MEMORY = "idle CPU, % of a core", "a worker's resident memory, MiB"
RELEASE, RELEASE_COMMIT = "release 0.2.0", "fd66696"
WATCHES = 50


class IdleWorker:
    def __init__(self, code: Path, places: list[Place]) -> None:
        program, services = ROOT / "benchmarks" / "idle_worker.py", [p.service for p in places]
        self._process = subprocess.Popen(
            [sys.executable, program, places[0].url, places[0].root, *services],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": str(code)},
        )

    def cpu(self) -> float:
        """The first call waits until all of its watches are ready."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return float(self._process.stdout.readline())

    def resident(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def close(self) -> None:
        with self._process:
            self._process.kill()


def run(bench: Bench) -> None:
    """All rounds run at once, in a process each. The full window holds one audit of each watch."""
    seconds, rounds = bench.scale.idle_seconds, range(min(3, bench.scale.rounds))
    for registry in bench.registries("etcd", "consul"):
        bench.say(f"{registry.kind}: {WATCHES} idle watches")
        places = [registry.new_service(10) for _ in range(WATCHES)]
        with contextlib.ExitStack() as stack:
            workers = []
            for name, code in stack.enter_context(_contenders(bench)).items():
                for _ in rounds:
                    worker = stack.enter_context(contextlib.closing(IdleWorker(code, places)))
                    worker.cpu()
                    workers.append((name, worker))
            time.sleep(seconds / 2)  # a young watch on Consul has short waits
            before = [worker.cpu() for _, worker in workers]
            time.sleep(seconds)
            for (name, worker), start in zip(workers, before, strict=True):
                series = Series(CPU, registry.kind, name, WATCHES)
                bench.results.add(series, (worker.cpu() - start) / seconds, 100)
                bench.results.add(series._replace(measure=MEMORY), worker.resident(), 2**-20)


@contextlib.contextmanager
def _contenders(bench: Bench) -> Iterator[dict[str, Path]]:
    """The folder that has the code of each. The release's is taken from the git history."""
    with tempfile.TemporaryDirectory() as folder:
        found = {"discovery": ROOT}
        try:
            for name, source in (("discovery", "discovery"), ("discovery_backends", "backends")):
                command = ["git", "archive", f"--prefix={name}/", f"{RELEASE_COMMIT}:{source}"]
                archive = subprocess.check_output(command, cwd=ROOT)
                subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            found[RELEASE] = Path(folder)
        except (OSError, subprocess.CalledProcessError) as error:
            bench.say(f"{RELEASE} is left out: {error}")
        yield found
