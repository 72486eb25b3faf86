"""`discovery lock`, and the example that runs a job in one worker."""

import contextlib
import json
import os
import signal
import sqlite3

import psutil
import pytest

from testbed.cable import Cable
from tests.support.commands import DISCOVERY, run, running
from tests.support.waiting import TTL, eventually
from tests.support.webservers import EXAMPLES, WebServer, gunicorn


def test_the_command_runs_under_the_lock_and_gets_its_token(real, connect, name):
    command = [
        "lock",
        name,
        f"--url={real.url}",
        "--timeout=0.2",
        "--",
        "sh",
        "-c",
        "echo $DISCOVERY_LOCK_TOKEN; exit 3",
    ]
    with connect(real).lock(name) as lock:
        busy, token = run(*command), lock.token
    assert (busy.returncode, busy.stdout) == (75, "") and "someone else" in busy.stderr
    assert (done := run(*command)).returncode == 3 and int(done.stdout) > token
    assert run("lock", name, f"--url={real.url}", "--", "/no/such").returncode == 127
    assert lock.acquire(0)


@pytest.mark.parametrize("end", ["loss", "signal"])
def test_the_command_is_stopped_when_the_lock_is_lost(real, keep, connect, name, end):
    cable = keep(Cable(real.kind, real.server))
    script = (
        "(trap '' TERM; exec sleep 60) & echo $!; wait"
        if end == "loss"
        else "sleep 60 & echo $!; wait"
    )
    options = [f"--url={cable.url}", f"--ttl={TTL}", "--json"]
    process = keep(
        running(
            [*DISCOVERY, "lock", name, *options, "--", "sh", "-c", script], start_new_session=True
        )
    )
    child = psutil.Process(int(eventually(lambda: process.lines[1:])[0]))
    assert json.loads(process.lines[0])["token"] > 0
    process.send_signal(signal.SIGTSTP)
    cable.swallow() if end == "loss" else process.terminate()
    assert process.wait(30) == (76 if end == "loss" else 143)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert end == "loss" or connect(real).lock(name).acquire(0)


@pytest.mark.manual
def test_the_example_runs_its_job_in_one_worker_of_several_hosts(single, keep, tmp_path):
    def runs():
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(tmp_path / "db")) as db,
        ):
            return db.execute("SELECT token, pid FROM runs ORDER BY rowid").fetchall()
        return []

    command = gunicorn("api_app:app", f"--config={EXAMPLES}/scheduler.conf.py")
    hosts = [
        WebServer(keep, command, single.url, JOB_DB=str(tmp_path / "db"), JOB_PERIOD="0.1")
        for _ in range(2)
    ]
    eventually(lambda: all(len(host.children()) == 2 for host in hosts) and len(runs()) > 15)
    for leaders in (1, 2):
        assert len(set(runs())) == leaders
        os.kill(runs()[-1][1], signal.SIGTERM)
        eventually(lambda n=leaders: len(set(runs())) > n and runs()[-3] == runs()[-1])
    assert runs() == sorted(runs(), key=lambda row: row[0])
