"""The recipes of the manual, as they are written, with the programs that they are for."""

import grp
import json
import os
import pwd
import re
import runpy
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from opentelemetry.instrumentation.requests import RequestsInstrumentor

from discovery import Instance, State
from discovery._cli.local.cluster import find_program
from discovery._cli.local.http import request
from discovery.contrib.requests import session
from discovery.toolkit import open_clients
from testbed.etcd import Etcd
from tests.support.commands import invoke, prints, running
from tests.support.manual import ROOT, example
from tests.support.tracing import traced
from tests.support.upstreams import URL, Upstream, reserve_port
from tests.support.waiting import TTL, becomes, eventually, repeating, throughout


@pytest.fixture
def load(keep, monkeypatch, tmp_path):
    """Runs a recipe in this process, and gives its names."""

    def load(file, url, edit=str):
        monkeypatch.setenv("DISCOVERY_URL", url)
        (tmp_path / file).write_text(edit(example("recipes.md", file)))
        before, names = open_clients(), runpy.run_path(tmp_path / file)
        for client in set(open_clients()).difference(before):
            keep(client)
        return names

    return load


@pytest.fixture
def url(etcd, name):
    """With a root of its own, so that `api` is this test's."""
    return f"{etcd.url}?root=/{name}&ttl={TTL}"


@pytest.fixture
def serve(keep, connect):
    def serve(url, behaviour=200, **fields):
        server = keep(Upstream(behaviour))
        server.listed = connect(url).register(Instance("api", "127.0.0.1", server.port, **fields))
        server.listed.wait_ready()
        return server

    return serve


BROKER = """
import os
broker_transport_options = dict(
    data_folder_out="sent", data_folder_in="queue", control_folder=f"control{os.getpid()}"
)
"""


@pytest.fixture
def broker(keep, tmp_path):
    """Celery's file broker can read a file before it is written, so no two processes share one."""
    (tmp_path / "broker.py").write_text(BROKER)
    for folder in ("sent", "queue"):
        (tmp_path / folder).mkdir()

    def deliver(_):
        for message in (tmp_path / "sent").iterdir():
            if message.stat().st_size:
                message.rename(tmp_path / "queue" / message.name)

    keep(repeating(deliver, pause=0.05))
    return {"CELERY_BROKER_URL": "filesystem://", "CELERY_CONFIG_MODULE": "broker"}


def test_celery_runs_the_job_under_one_scheduler_at_a_time(
    url, serve, keep, host, broker, tmp_path
):
    api = serve(url)
    (tmp_path / "tasks.py").write_text(example("recipes.md", "tasks.py").replace(": 60}", ": 0.5}"))
    env = broker | {"DISCOVERY_URL": url, "TMPDIR": str(host.folder), "PYTHONUNBUFFERED": "1"}
    env["PATH"] = str(Path(sys.executable).parent)
    host.folder /= f"discovery-{os.geteuid()}"
    work, schedule = re.findall(r"^\$ (.*celery.*)", (ROOT / "docs/recipes.md").read_text(), re.M)

    def start(command):
        return keep(running([*shlex.split(command), "--loglevel=info"], cwd=tmp_path, env=env))

    worker, first = start(work), start(schedule)
    try:
        prints(first, "Sending due task report")
        second = start(schedule)
        for child in (1, 2):
            prints(worker, f"ForkPoolWorker-{child}] Task tasks.report")
        eventually(lambda: len(api.requests) >= 8)
        assert second.lines == [] and len(host.started) == 1
        first.terminate()
        prints(second, "Sending due task report")
        assert first.wait(30) is not None
        done = len(api.requests)
        eventually(lambda: len(api.requests) > done + 3)
        second.terminate()
        second.wait(30)
    finally:
        worker.terminate()
        worker.wait(30)
    assert {tuple(line) for line, _, _ in api.requests} == {("POST", "/reports")}
    assert "Traceback" not in "".join(worker.lines)


def test_each_attempt_has_a_span_below_that_of_its_call(url, serve, load, keep):
    bad, good = serve(url, 503), serve(url)
    bad.delay = 0.05
    http = keep(load("traced.py", url)["http"])
    with traced(RequestsInstrumentor()) as (spans, _):
        while not bad.requests:
            assert http.get(URL).status_code == 200
        failed, succeeded, call = spans()[-3:]
    assert [
        (each.attributes["server.port"], each.status.is_ok, each.parent)
        for each in (failed, succeeded)
    ] == [(bad.port, False, call.context), (good.port, True, call.context)]
    assert call.start_time < failed.start_time < failed.end_time - 0.05e9 < succeeded.end_time


def test_the_primary_is_followed_through_patronis_switchover(real, load, name):
    """patroni.json has the writes that Patroni 4.1.6 made to etcd, up to and in a switchover."""
    prefix = f"{'/' * (real.kind == 'etcd')}service/{name}/"
    recipe = load("database.py", real.url, lambda code: code.replace("/service/main/", prefix))
    primary, heard, keys = recipe["primary"], [], {}
    primary.subscribe(heard.append)
    eventually(lambda: heard)
    for edits in json.loads(Path(__file__).with_name("patroni.json").read_text()):
        count = len(heard)
        real.transact({prefix + k: None if v is None else v.encode() for k, v in edits.items()})
        keys |= edits
        eventually(lambda count=count: len(heard) > count)
        assert primary.value is None or primary.value in keys[f"members/{keys['leader']}"]
    changes = [now for before, now in zip(["", *heard], heard, strict=False) if now != before]
    old, new = (f"postgres://127.0.0.1:{port}/postgres" for port in (5441, 5442))
    assert changes == [None, old, None, new] and primary.status.state is State.LIVE


def test_the_canarys_share_follows_its_key(url, serve, load, keep, name):
    _, canary = serve(url), serve(url, tags=["canary"])
    recipe = load("canary.py", url, lambda code: code.replace("rollout/", f"{name}/"))
    http = keep(session(recipe["client"]))

    def percent():
        return 5 * sum(int(http.get(URL).text) == canary.port for _ in range(20))

    assert percent() == 0
    for value, share in [("5", 5), ("50", 50), ("half", 50), ("150", 50), ("0", 0)]:
        assert invoke("write", f"{name}/api/canary={value}", "--url", url).returncode == 0
        if value == "half":
            becomes(recipe["share"], State.STALE)
        else:
            eventually(lambda value=value: recipe["share"].value == float(value))
        eventually(lambda share=share: percent() == share)


def test_nginx_follows_the_instances_and_keeps_them_through_an_outage(serve, keep, tmp_path):
    etcd, port = keep(Etcd()), reserve_port(keep)
    first, second = serve(etcd.url), serve(etcd.url, weight=3)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(
        f"user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; pid {tmp_path}/pid; error_log stderr; events {{}} http {{ access_log off;"
        + "".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)
        + f"include {tmp_path}/api.conf;"
        f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://api; }} }} }}"
    )
    nginx = tmp_path / "nginx"
    nginx.write_text(
        f'#!/bin/sh\nexec {find_program("nginx")} -e stderr -c {tmp_path}/nginx.conf "$@"\n'
    )
    nginx.chmod(0o755)
    code = example("recipes.md", "upstream.py").replace("/etc/nginx/conf.d", str(tmp_path))
    env = {"PATH": f"{tmp_path}:{os.defpath}", "DISCOVERY_URL": f"{etcd.url}?ttl={TTL}"}
    writer = keep(running([sys.executable, "-c", code], env=env))
    eventually((tmp_path / "api.conf").exists)
    server = keep(running([nginx]))

    def answers():
        replies = (request(port, "/") for _ in range(4))
        return sorted(int(body) if status == 200 else status for status, body in replies)

    try:
        eventually(lambda: answers() == sorted([first.port, *[second.port] * 3]))
        second.listed.drain()
        eventually(lambda: answers() == [first.port] * 4)
        first.listed.close()
        eventually(lambda: answers() == [502] * 4)
        second.listed.update(draining=False)
        eventually(lambda: answers() == [second.port] * 4)
        eventually(lambda: len(psutil.Process(server.pid).children()) == 1)  # the reload is over
        etcd.kill()
        throughout(TTL + 1, lambda: answers() == [second.port] * 4)
        assert writer.poll() is None
    finally:
        writer.kill()
        server.terminate()
        server.wait(30)
