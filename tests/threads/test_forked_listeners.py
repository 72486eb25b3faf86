"""A forked child that reads only what its listeners keep still hears of every change."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from discovery._cli.local.http import request
from testbed.cable import Cable
from tests.support.commands import prints, running
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, eventually, throughout
from tests.support.webservers import WebServer, gunicorn

SUPPORT = Path(__file__).parent.parent / "support"

CHILD = """
import sys
url, name, how = sys.argv[1:]
if how == "gevent":
    from gevent import monkey; monkey.patch_all()
import gc, os, threading, discovery
from waiting import TTL, eventually

kept, client = {}, discovery.Client(url, ttl=TTL)
if how != "a dropped client":
    client.session.subscribe(lambda status: None)
client.watch_prefix(name).subscribe(lambda change: kept.update(change.snapshot))
eventually(lambda: kept)
writer = discovery.Client(url)
del client
gc.collect()
if child := os.fork():
    writer.put(name, "new")
    os._exit(os.waitpid(child, 0)[1] != 0)
if how == "a grandchild" and (child := os.fork()):
    os._exit(os.waitpid(child, 0)[1] != 0)
eventually(lambda: kept[name] == b"new", within=TTL)
os._exit(0)
"""


def run(program, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", program, *arguments]
    subprocess.run(command, cwd=SUPPORT, check=True, timeout=60)


@pytest.mark.parametrize("how", ["a dropped client", "a grandchild", "gevent"])
def test_a_childs_listener_hears_within_ttl(real, name, how):
    real.put(name, b"old")
    run(CHILD, real.url, name, how)


PATCHED_LATE = """
import os, sys, time, discovery
discovery.Client("memory://").watch_prefix("k").subscribe(lambda change: None)
sys.modules["discovery._threads.forks"].SETTLE = 3  # so that a slow import comes first
if os.fork():
    sys.exit(os.wait()[1] != 0)
from gevent import monkey; monkey.patch_all()
sys.stdin.read()
os._exit(0)
"""


def test_a_child_that_only_then_imports_gevent_is_told_why_it_does_not_hear(keep):
    process = keep(running([sys.executable, "-c", PATCHED_LATE], stdin=subprocess.PIPE))
    try:
        prints(process, "gevent was first imported after the fork")
    finally:
        process.stdin.close()


STATES = """
import os, sys, discovery
from waiting import TTL, eventually

client, heard = discovery.Client(sys.argv[1], ttl=1), {}
client.watch_prefix("k").subscribe_state(lambda status: heard.update(watcher=status.state.value))
other = discovery.Client(sys.argv[1], ttl=1)
other.session.subscribe(lambda status: heard.update(session=status.state.value))
client.election(sys.argv[2], "me").subscribe(lambda news: heard.update(leader=news.is_leader))
eventually(lambda: heard == {"watcher": "live", "session": "live", "leader": True})
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
print("forked", flush=True)
eventually(lambda: heard["watcher"] == "stale" and not heard["leader"], within=TTL)
eventually(lambda: other.session.started, within=TTL)
os._exit(0)
"""


def test_state_and_election_listeners_are_not_left_with_the_parents_news(consul, keep, name):
    cable = keep(Cable("consul", consul.server))
    process = keep(running([sys.executable, "-c", STATES, cable.url, name], cwd=SUPPORT))
    eventually(lambda: "forked\n" in process.lines)
    cable.cut()
    assert process.wait(30) == 0, process.lines
    assert any("before this process was forked" in line for line in process.lines)


IDLE = """
import os, subprocess, sys, threading, time, discovery

def threads_in_a_child():
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(threading.active_count())

def alone():
    assert threading.active_count() == 1

watcher = discovery.Client(sys.argv[1]).watch_prefix("k")
watcher.wait_ready()
assert threads_in_a_child() == 1
with watcher.subscribe(lambda change: None):
    subprocess.run(["true"], preexec_fn=alone, check=True)
    assert threads_in_a_child() == 2  # one that sleeps, and no connection yet
assert threads_in_a_child() == 1
watcher.subscribe(lambda change: None)
watcher.close()
assert threads_in_a_child() == 1
"""


def test_a_child_that_execs_or_has_no_listener_pays_nothing(consul):
    run(IDLE, consul.url)


APP = """
import json, os, time, discovery
client, kept, name = discovery.Client(os.environ["URL"], ttl=600), {}, os.environ["NAME"]
client.watch_prefix(name).subscribe(lambda change: kept.update(change.snapshot))
election = client.election(name + "-e", "me")
while not (kept and election.is_leader):
    time.sleep(0.01)
time.sleep(1)  # a thread that waits for the GIL while uWSGI forks would hang the worker

def app(environ, start_response):
    try:
        leads = election.is_leader
    except discovery.Closed as error:
        leads = str(error)
    start_response("200 OK", [])
    return [json.dumps([kept[name].decode(), leads]).encode()]
"""


@pytest.mark.parametrize("server", ["gthread", "gevent", "uwsgi"])
def test_what_an_app_sets_up_before_the_servers_fork_works_or_says_why(
    real, keep, name, tmp_path, server
):
    (tmp_path / "preloaded.py").write_text(APP)
    real.put(name, b"old")
    port = reserve_port(keep)
    if server == "uwsgi":
        options = [f"--http-socket=127.0.0.1:{port}", "--master", "--module=preloaded:app"]
        command = [Path(sys.executable).with_name("pyuwsgi"), *options]
    else:
        command = gunicorn("preloaded:app", "--preload", f"-k{server}", f"-b127.0.0.1:{port}")
    command = ["env", f"PYTHONPATH={tmp_path}", f"NAME={name}", f"URL={real.url}", *command]
    web = WebServer(keep, command, real.url)

    def answer():
        status, body = request(port, "/", timeout=20)
        return status == 200 and json.loads(body)

    value, leads = eventually(answer)
    assert value == "old" and "before this process was forked" in leads
    real.put(name, b"new")
    eventually(lambda: answer()[0] == "new", within=TTL)
    throughout(0.2, lambda: "Traceback" not in web.log)
    assert web.log.count("--py-call-uwsgi-fork-hooks") == (server == "uwsgi")
