"""`discovery register`."""

import json
import os
import signal
import socket
import sys
import time

import psutil
import pytest

from discovery import Instance
from tests.support.commands import DISCOVERY, prints, run, running
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, Recorder, eventually, reaches, throughout

# Listens once it gets SIGUSR1, reports each signal, and exits with 7 on SIGTERM or SIGINT.
SERVER = """
import os, signal, socket, sys, time
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
server.bind(("127.0.0.1", int(sys.argv[1])))
def handle(number, frame):
    os.write(1, f"got {signal.Signals(number).name} at {time.time()}\\n".encode())
    if number == signal.SIGUSR1:
        server.listen(1000)
    if number in (signal.SIGTERM, signal.SIGINT):
        sys.exit(7)
for name in "SIGUSR1 SIGUSR2 SIGHUP SIGTERM SIGINT".split():
    signal.signal(getattr(signal, name), handle)
print("child", os.getpid(), sys.argv[2:], flush=True)
time.sleep(60)
"""


@pytest.fixture
def wrapped(keep, connect, name):
    def start(registry, *options, listening=True):
        port = str(reserve_port(keep))
        command = [
            *DISCOVERY,
            "register",
            name,
            f"127.0.0.1:{port}",
            "--id=a",
            "--url",
            registry.url,
        ]
        command += [*options, "--", sys.executable, "-c", SERVER, port, "--url", "$HOME; x"]
        wrapper = keep(running(command, start_new_session=True))
        wrapper.child = psutil.Process(int(prints(wrapper, "child").split()[1]))
        watcher = connect(registry).watch_service(name)
        if listening:
            wrapper.send_signal(signal.SIGUSR1)
            reaches(watcher, {"a"})
        return wrapper, watcher

    return start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["term", "ctrl-c"])
def test_it_withdraws_then_drains_then_stops_the_command(real, wrapped, number):
    wrapper, watcher = wrapped(real, "--drain=1.5")
    gone_at = []
    watcher.subscribe(lambda change: change.removed and gone_at.append(time.time()))
    Recorder(watcher)  # once that has had its first change, so has the listener above
    os.killpg(wrapper.pid, number)  # as a terminal does
    assert wrapper.wait(10) == 7
    stopped_at = float(prints(wrapper, f"got {number.name}").split()[-1])
    assert stopped_at - gone_at[0] > 1


def test_it_registers_only_once_the_check_passes_and_forwards_signals(etcd, wrapped):
    wrapper, watcher = wrapped(etcd, listening=False)
    assert "['--url', '$HOME; x']" in prints(wrapper, "child")
    throughout(1.5, lambda: not watcher.snapshot())
    for name in ("SIGUSR1", "SIGHUP", "SIGUSR2"):
        wrapper.send_signal(getattr(signal, name))
        prints(wrapper, f"got {name}")
    reaches(watcher, {"a"})


def test_a_second_signal_cuts_the_drain_short(etcd, wrapped):
    wrapper, watcher = wrapped(etcd, "--drain=60")
    wrapper.terminate()
    reaches(watcher, {})
    wrapper.terminate()
    assert wrapper.wait(5) == 7


def test_it_withdraws_when_the_command_dies(real, wrapped):
    wrapper, watcher = wrapped(real, "--ttl=60")
    wrapper.child.kill()
    assert wrapper.wait(5) == 128 + signal.SIGKILL
    reaches(watcher, {}, within=TTL / 3)


def test_the_command_does_not_outlive_a_killed_wrapper(etcd, wrapped):
    wrapper, _ = wrapped(etcd)
    wrapper.kill()
    prints(wrapper, "got SIGTERM")


def test_without_a_command_it_registers_an_address(real, keep, connect, name):
    options = [
        "--check=none",
        "--tag=a",
        "--tag=b",
        "--meta=k=v=w",
        "--weight=3",
        "--url",
        real.url,
    ]
    process = keep(running([*DISCOVERY, "register", name, "[::1]:80", *options]))
    watcher = connect(real).watch_service(name)
    expected = Instance(name, "::1", 80, tags=["a", "b"], meta={"k": "v=w"}, weight=3)
    reaches(watcher, {"[::1]:80": expected})
    eventually(lambda: any("is visible" in line for line in process.lines))
    process.terminate()
    assert process.wait(5) == 0
    reaches(watcher, {}, within=TTL / 3)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["127.0.0.1:80", "--check=none", "--", "no-such-command"], 127, "cannot run"),
        (["127.0.0.1:80", "--check=none", "--", "sh", "-c", "exit 3"], 3, ""),
        (["127.0.0.1", "--", "echo", "ran"], 2, "no port"),
        (["127.0.0.1:80", "--meta", "k", "--", "echo", "ran"], 2, "KEY=VALUE"),
        (["127.0.0.1:80", "--check", "/health", "--", "echo", "ran"], 2, "http://"),
    ],
)
def test_exit_statuses(arguments, status, cause):
    result = run("register", "--url=memory://", "web", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_an_odd_folder_in_the_path_does_not_make_a_missing_command_look_forbidden(tmp_path):
    (tmp_path / "no-such-command").mkdir()  # it is denied, as a locked folder is to all but root
    arguments = ["127.0.0.1:80", "--check=none", "--", "no-such-command"]
    result = run("register", "--url=memory://", "web", *arguments, env={"PATH": str(tmp_path)})
    assert result.returncode == 127 and "no such command" in result.stderr


def test_a_bare_port_means_this_host(real, keep, connect, name):
    port = keep(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    options = ["--advertise=127.0.0.0/8", "--port=grpc=9000", "--json", f"--url={real.url}"]
    process = keep(running([*DISCOVERY, "register", name, f":{port}", *options]))
    web = Instance(name, "127.0.0.1", port, ports={"grpc": 9000})
    reaches(connect(real).watch_service(name), {web.id: web})
    assert json.loads(prints(process, "{"))["value"]["ports"] == {"grpc": 9000}
