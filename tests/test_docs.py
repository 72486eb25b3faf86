"""The manual's examples run, its links lead somewhere, and its API page is the API."""

import contextlib
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest

import discovery
from discovery._cli.local.http import request
from tests.support.commands import python, running
from tests.support.manual import ROOT, example
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    """Blocks with more than `python` after the fence are files, which need a real registry."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.manual
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    quiet = "import logging; logging.disable(logging.WARNING)"  # outages are part of the examples
    command = [sys.executable, "-c", "\n".join([quiet, *examples(page)])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_readmes_first_example_prints_what_it_says():
    code = examples(ROOT / "README.md")[0]
    printed = python(code).stdout.splitlines()
    assert printed == re.findall(r"print\(.*  # (.*)", code) and "STALE" in printed[1]


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
        return {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}

    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))]
    assert links and broken == []


@pytest.mark.manual
def test_the_quick_start_and_the_readmes_call_work_as_written(single, keep, host, tmp_path):
    ports = {port: str(reserve_port(keep)) for port in ("8000", "8001", "9001", "9002")}
    pages = ["README.md", "docs/quickstart.md", "docs/sharing.md"]
    text = "".join((ROOT / page).read_text() for page in pages)
    text = re.sub("|".join(ports), lambda port: ports[port[0]], text)
    for file, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', text, re.S | re.M):
        (tmp_path / file).write_text(code)
    env = os.environ | {"DISCOVERY_URL": single.url, "GUNICORN_CMD_ARGS": "--no-control-socket"}
    env["TMPDIR"] = str(host.folder)
    host.folder /= f"discovery-{os.geteuid()}"
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def start(command):
        process = keep(running(shlex.split(command), cwd=tmp_path, env=env))
        keep(stopping(process))
        return process

    def served_by():
        replies = [request(int(ports["8000"]), "/", timeout=20) for _ in range(4)]
        return {status == 200 and json.loads(body)["user"]["served_by"] for status, body in replies}

    first, *_ = map(start, re.findall(r"^\$ (.*) &$", text, re.M))
    eventually(lambda: served_by() == {ports["9001"], ports["9002"]})
    start(re.search(r"^\$ (gunicorn .* app:app)$", text, re.M)[1])
    eventually(lambda: b'"id":42' in request(int(ports["8001"]), "/", timeout=20)[1])
    output = subprocess.check_output(
        [sys.executable, "worker.py"], cwd=tmp_path, env=env, timeout=30
    )
    assert output.endswith(b" True\n") and len(host.started) == 1
    first.terminate()
    while first.poll() is None:
        assert False not in served_by()
    assert served_by() == {ports["9002"]}


@pytest.mark.manual
def test_the_contract_runs_outside_the_checkout_as_written(tmp_path):
    (tmp_path / "test_contract.py").write_text(example("backends.md", "test_contract.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-k", "members or full_keys"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert "1 passed, 1 skipped" in output


@contextlib.contextmanager
def stopping(process):
    """Gently, so that gunicorn takes its workers along."""
    yield
    process.terminate()
    process.wait(30)


def test_the_api_page_names_exactly_what_is_public():
    page = (ROOT / "docs" / "api.md").read_text()
    rows = dict(re.findall(r"^\| \[?`([A-Z]\w+|discovery[.\w]+).*? \| (.*) \|$", page, re.M))
    rows["Client"] = " ".join(re.findall(r"^\| (`.*?) \|", page.split("\n## ")[1], re.M))
    listed = {name: set(re.findall(r"`(\w+)[(`]", row)) - {"Mapping"} for name, row in rows.items()}
    listed["ServiceWatcher"] |= listed["Watcher"]
    assert {name for name in listed if "." not in name} == set(discovery.__all__)
    with discovery.Client("memory://") as client:  # some members are made by a constructor
        made = {"ServiceWatcher": client.watch_service("a"), "Check": discovery.Check(bool)}
        made["Attempt"] = made["ServiceWatcher"].balancer.attempt(discovery.Instance("a", "h", 1))
        for name, members in listed.items():
            if "." in name:
                assert members == set(importlib.import_module(name).__all__)
            elif not issubclass(kind := getattr(discovery, name), Exception):
                inherited = dir(Mapping) if issubclass(kind, Mapping) else ()
                found = set(dir(made.get(name, kind))).difference(inherited)
                assert members == {each for each in found if each[0] != "_"}, name


@pytest.mark.parametrize("how", ["unit file", "entry point"])
def test_the_unit_file_and_the_entry_point_work_as_written(etcd, keep, connect, tmp_path, how):
    """Each is started and stopped as systemd or Docker would, with only its paths replaced."""
    port, programs = reserve_port(keep), str(Path(sys.executable).parent)
    page = (ROOT / "docs" / "deployment.md").read_text().replace("8000", str(port))
    page = page.replace("etcd://10.0.0.1:2379\n", f"{etcd.url}?advertise=127.0.0.1\n")
    page = page.replace("/srv/web/venv/bin", programs).replace("0.0.0.0:", "127.0.0.1:")
    unit = dict(re.findall(r"^([A-Z]\w+)=(.*)", page, re.M))
    (tmp_path / "app.py").write_text("def app(environ, start): start('200 OK', []); return []")
    if how == "unit file":
        config = re.search(r"^# gunicorn.conf.py\n(.*?)^```", page, re.S | re.M)[1]
        (tmp_path / "gunicorn.conf.py").write_text(config)
        command = shlex.split(unit["ExecStart"])
    else:
        lines = re.findall(
            r"^(?:ENTRYPOINT|CMD) (.*)",
            page.replace(f'":{port}", "app', f'"127.0.0.1:{port}", "app'),
            re.M,
        )
        command = [word for line in lines for word in json.loads(line)]
    env = os.environ | dict([unit["Environment"].split("=", 1)])
    env |= {"PATH": programs, "GUNICORN_CMD_ARGS": "--no-control-socket"}
    process = keep(running(command, cwd=tmp_path, env=env))
    keep(stopping(process))
    watcher = connect(etcd).watch_service("web")
    eventually(lambda: f"127.0.0.1:{port}" in watcher.snapshot())
    process.terminate()
    eventually(lambda: f"127.0.0.1:{port}" not in watcher.snapshot())
    assert request(port, "/")[0] == 200 and process.wait(10) == 0
