"""The benchmarks run, judge by their figures, and leave a user's registry as it was."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from etcd3 import etcdrpc

from benchmarks import __main__ as command_line
from benchmarks import faults
from benchmarks.bench import QUICK, Bench
from benchmarks.checkpoint import Checkpoint
from benchmarks.report import report
from benchmarks.results import Results, Series
from testbed.etcd import Etcd
from tests.support.commands import running
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent
ALWAYS_RUN = {"routing", "calls", "unwell", "keys"}  # they need no registry, or not for all of it


def contents(registry):
    if registry.kind == "consul":
        nodes = [node["Node"] for node in registry.query("/v1/catalog/nodes")]
        return nodes, registry.query("/v1/catalog/services"), registry.query("/v1/kv/?keys")
    everything = etcdrpc.RangeRequest(key=b"\0", range_end=b"\0")
    return list(registry.call("KV", "Range", everything).kvs)


def test_a_run_on_the_users_registry_writes_its_results_and_cleans_up(single, tmp_path):
    single.put("mine", b"1")
    single.add_instance("web", "a")
    before = contents(single)
    options = ["--quick", "--only=watchers", f"--url={single.url}", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "benchmarks", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    assert contents(single) == before
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len({row["contender"] for row in rows}) == 2
    assert all(sample > 0 for row in rows for sample in row["samples"])
    assert (tmp_path / "watchers.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "results.md").read_text() in result.stdout


def test_an_interrupted_run_cleans_up_too(keep, tmp_path):
    etcd = keep(Etcd())
    options = ["--only=idle", f"--url={etcd.url}", f"--out={tmp_path}"]
    process = keep(running([sys.executable, "-m", "benchmarks", *options], cwd=ROOT))
    eventually(lambda: contents(etcd))
    process.terminate()
    assert (process.wait(30), contents(etcd)) == (1, [])


@pytest.fixture
def bench_of(tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint.json", options=())
    return lambda kind: Bench(QUICK, [kind], {}, checkpoint)


@pytest.mark.parametrize(
    "section", sorted(command_line.SECTIONS.keys() - {"kubernetes", *ALWAYS_RUN})
)
def test_a_section_passes_over_a_backend_that_it_does_not_measure(section, bench_of):
    bench = bench_of("kubernetes")
    command_line.SECTIONS[section](bench)
    assert bench.results.samples == {}


def test_a_fault_that_cannot_be_set_up_reports_its_own_error(monkeypatch, bench_of):
    def trial(bench, kind, fault, setting_up, ready):
        if fault is faults.FAULTS[-1]:
            ready.abort()
            raise OSError("no server")
        ready.wait()

    monkeypatch.setattr(faults, "_trial", trial)
    monkeypatch.setattr(faults, "_silent_trial", trial)
    monkeypatch.setattr(faults, "_crash", lambda *_: None)
    with pytest.raises(OSError, match="no server"):
        faults.run(bench_of("etcd"))


@pytest.fixture
def bench_with(monkeypatch, tmp_path):
    """Run two sections that each note `value`. The second may be interrupted after it has."""
    monkeypatch.setattr(command_line.signal, "signal", lambda *_: None)
    monkeypatch.setattr(command_line.logging.getLogger("discovery"), "handlers", [])

    def run(value, *options, interrupted=False):
        def first(bench):
            bench.results.add(Series("first", "any", "discovery", 1), value)

        def second(bench):
            bench.results.add(Series("second", "any", "discovery", "a case"), value)
            if interrupted:
                raise KeyboardInterrupt

        monkeypatch.setattr(command_line, "SECTIONS", {"first": first, "second": second})
        result = CliRunner().invoke(command_line.main, [f"--out={tmp_path}", *options])
        rows = json.loads((tmp_path / "results.json").read_text())["results"]
        return result, [row["samples"] for row in rows]

    return run


def test_a_resumed_run_keeps_finished_sections_and_repeats_the_interrupted_one(bench_with):
    assert bench_with(1, "--resume", interrupted=True)[1] == [[1], [1]]
    assert bench_with(2, "--resume")[1] == [[1], [2]]
    assert bench_with(3)[1] == [[3], [3]]


def test_a_resumed_run_keeps_the_finished_rounds_of_a_section(tmp_path):
    def rounds_run(interrupted_in=None):
        checkpoint, ran = Checkpoint(tmp_path / "checkpoint.json", options=()), []
        checkpoint.restore()
        for _ in checkpoint.remaining(["section"]):
            for step in checkpoint.remaining("abc"):
                ran.append(step)
                if step == interrupted_in:
                    return ran
        return ran

    assert [rounds_run("b"), rounds_run(), rounds_run()] == [["a", "b"], ["b", "c"], []]


@pytest.mark.parametrize("changed", ["code", "options"])
def test_a_resumed_run_does_not_mix_figures(bench_with, changed, monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.checkpoint.ROOT", tmp_path)
    (tmp_path / "discovery").mkdir()
    bench_with(1, interrupted=True)
    if changed == "code":
        (tmp_path / "discovery" / "new.py").write_text("faster = True")
    result, samples = bench_with(2, "--resume", *["--quick"] * (changed == "options"))
    assert (result.exit_code, samples) == (1, [[1], [1]])
    assert "from other code, options or versions" in result.output


def test_a_target_is_judged_by_the_median_of_each_rounds_ratio():
    results = Results()
    for measure, backend, peer, rounds in [
        ("delay p50, ms", "etcd", "python-etcd3", [(1, 1), (20, 10), (6, 5)]),
        ("delay p50, ms", "consul", "py-consul", [(1, 2), (None, 2)]),
    ]:
        for ours, theirs in rounds:
            results.add(Series(measure, backend, "discovery", 1000), ours)
            results.add(Series(measure, backend, peer, 1000), theirs)
    text = report(results)
    assert "over python-etcd3 | 1.1 | 1.2 (1 to 2) | **missed** |" in text
    assert "over py-consul | 0.5 | 0.5, **never** in 1 of 2 | **missed** |" in text
