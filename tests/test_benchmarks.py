"""The benchmarks run, judge by their figures, and leave a user's registry as it was."""

import json
import subprocess
import sys
from pathlib import Path

from etcd3 import etcdrpc

from benchmarks.report import report
from benchmarks.results import Results, Series
from testbed.etcd import Etcd
from tests.support.commands import running
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent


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
    assert "over python-etcd3 | 1.15 | 1.2 (1 to 2) | **missed** |" in text
    assert "over py-consul | 0.8 | 0.5, **never** in 1 of 2 | **missed** |" in text
