"""`discovery watch`, `list` and `demo`."""

import json
import os
import pty
import signal
import subprocess
from unittest.mock import Mock

import pytest

from discovery import State
from discovery._cli.watch import follow
from testbed.cable import Cable
from testbed.meddlers import meddler_for
from tests.support.commands import DISCOVERY, events, prints, run, running
from tests.support.waiting import eventually


def test_list_prints_lines_or_json(real, name):
    real.add_instance(name, name, port=81)
    assert run("list", name, "--url", real.url).stdout.startswith("127.0.0.1:81  id=")
    env = {**os.environ, "DISCOVERY_URL": real.url}
    value = json.loads(run("list", name, "--json", env=env).stdout)["value"]
    assert (value["name"], value["id"], value["port"], value["tags"]) == (name, name, 81, [])


def test_list_of_a_prefix_escapes_for_people_and_loses_nothing_for_programs(real, name):
    real.transact({f"{name}/a": "é\x1b[2J\n".encode(), f"{name}/b": b"\xff"})
    arguments = ("list", "--prefix", name, "--url", real.url)
    assert run(*arguments).stdout == f"{name}/a = é\\x1b[2J\\n\n{name}/b = \\xff\n"
    assert [json.loads(line) for line in run(*arguments, "--json").stdout.splitlines()] == [
        {"key": f"{name}/a", "value": "é\x1b[2J\n"},
        {"key": f"{name}/b", "value_base64": "/w=="},
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["list", "--url", "memory://"], 2, "SERVICE or --prefix"),
        (["watch", "a", "--prefix", "b", "--url", "memory://"], 2, "SERVICE or --prefix"),
        (["list", "web"], 2, "DISCOVERY_URL"),
        (["watch", "web", "--url", "memory://", "--fail-after", "nan"], 2, "--fail-after"),
    ],
)
def test_bad_usage_is_explained_without_a_traceback(arguments, status, cause):
    result = run(*arguments)
    assert result.returncode == status
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["list", "--timeout", "1"], ["watch", "--fail-after", "1"]])
def test_an_unreachable_registry_is_a_failure_not_an_empty_list(real, keep, command):
    cable = keep(Cable(real.kind, real.server))
    cable.cut()
    result = run(*command, "web", "--url", cable.url)
    assert result.returncode == 1
    assert cable.address in result.stderr and "empty" not in result.stdout


def test_watch_follows_a_service_through_every_fault(single, keep):
    proxy = keep(meddler_for(single))
    single.add_instance("web", "first")
    single.back_up()
    watch = keep(running([*DISCOVERY, "watch", "web", "--json", "--ttl=2", "--url", proxy.url]))

    def shows(state, *ids):
        def view():
            shown, latest = set(), None
            for event in events(watch):
                latest = event.get("state", latest)
                if event["event"] in ("added", "removed"):
                    shown ^= {event["value"]["id"]}
            return latest, shown

        try:
            eventually(lambda: view() == (state, set(ids)))
        except AssertionError:
            raise AssertionError(f"not {state} with {ids}:\n{''.join(watch.lines)}") from None

    shows("live", "first")
    single.remove_instance("web", "first")
    shows("live")

    (server := single.server).freeze()
    shows("stale")
    server.thaw()
    single.add_instance("web", "thawed")
    shows("live", "thawed")

    proxy.muted = True
    single.add_instance("web", "muted")
    shows("live", "thawed", "muted")
    if single.kind == "etcd":
        single.remove_instance("web", "thawed")
        single.compact()
        shows("live", "muted")
    proxy.muted = False

    single.restore()
    shows("live", "first")
    single.wipe()
    single.add_instance("web", "last")
    shows("live", "last")
    watch.send_signal(signal.SIGINT)
    assert watch.wait(5) == 130
    assert not any("Traceback" in line for line in watch.lines)


def test_why_a_watch_is_starting_is_not_printed_after_it_went_live(memory, connect):
    memory.stop()
    watcher, printed = connect(memory).watch_prefix("a"), []
    starting = eventually(lambda: (status := watcher.status).last_error and status)

    def statuses():
        memory.start()
        eventually(lambda: State.LIVE in printed)
        yield starting  # as if the thread had been held up since it read this
        yield watcher.status
        raise KeyboardInterrupt

    readings = statuses()

    class Overtaken:
        subscribe, subscribe_state = watcher.subscribe, watcher.subscribe_state
        status = property(lambda self: next(readings))

    with pytest.raises(KeyboardInterrupt):
        follow(Overtaken(), Mock(status=lambda status: printed.append(status.state)), None)
    assert printed == [State.STARTING, State.LIVE]


def test_fail_after_exits_once_stale_for_that_long(real, keep, name):
    cable = keep(Cable(real.kind, real.server))
    watch = keep(
        running([*DISCOVERY, "watch", name, "--ttl=2", "--fail-after=3", "--url", cable.url])
    )
    prints(watch, "LIVE")
    cable.swallow()
    prints(watch, "STALE")
    with pytest.raises(subprocess.TimeoutExpired):
        watch.wait(1)
    assert watch.wait(10) == 1
    prints(watch, "not live for 3 s")
    assert "\x1b" not in "".join(watch.lines)


def test_a_terminal_gets_colour():
    ours, theirs = pty.openpty()
    env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    command = [*DISCOVERY, "watch", "web", "--url=memory://"]
    with subprocess.Popen(command, stdout=theirs, env=env) as watch, open(ours, "rb") as terminal:
        os.close(theirs)
        line = next(line for line in terminal if b"LIVE" in line)
        watch.terminate()
    assert line.startswith(b"\x1b[32m")


def test_watch_ends_when_nobody_reads_it(etcd, name):
    command = [*DISCOVERY, "watch", name, "--url", etcd.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        watch.stdout.readline()
        watch.stdout.close()
        etcd.add_instance(name, "a")
        assert watch.communicate(timeout=10)[1] == b""


@pytest.mark.parametrize("backend", ["memory", "etcd", "consul", "kubernetes"])
def test_the_demo_tells_its_story(backend):
    result = run("demo", "--backend", backend, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    told = [json.loads(line) for line in result.stdout.splitlines()]
    assert [event["answers"] for event in told if event["event"] == "requests"] == [
        {"web-1": 2, "web-2": 2, "web-3": 2},
        {"web-1": 3, "web-3": 3},
        {"web-1": 3, "web-3": 3},
        {"web-1": 2, "web-3": 2, "web-4": 2},
    ]
    assert [e["state"] for e in told if e["event"] == "state"] == ["live", "stale", "live"]
