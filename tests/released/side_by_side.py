"""A process of release 0.2.0 beside this code. `make test-upgrade` installs it, and runs these."""

import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from discovery import Instance, RegistrationState, State, relay
from tests.support.commands import invoke, running
from tests.support.waiting import TTL, becomes, eventually, reaches, throughout

RELEASE = Path(__file__).parents[2] / ".venv-release" / "bin"
# It evaluates each line of its input, and prints the result.
PROGRAM = """
import importlib.metadata, sys
from discovery import *
assert importlib.metadata.version("discovery-watch") == "0.2.0"
client = Client(sys.argv[1], ttl=float(sys.argv[2]), share=sys.argv[3] or False)
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


@pytest.fixture
def release(keep, tmp_path):
    def start(registry, share=""):
        command = [RELEASE / "python", "-I", "-c", PROGRAM, registry.url, str(TTL), share]
        process = keep(running(command, stdin=subprocess.PIPE, stderr=sys.stderr, cwd=tmp_path))

        def evaluate(code):
            count = len(process.lines)
            print(code, file=process.stdin, flush=True)
            return eventually(lambda: process.lines[count:])[0].strip()

        return evaluate

    return start


def old_command(*arguments):
    subprocess.run([RELEASE / "discovery", *arguments], check=True, timeout=60, env={})


def full(name, id):
    fields = {"tags": ["é"], "meta": {"zone": "a"}, "weight": 3, "ports": {"grpc": 9000}}
    return Instance(name, f"{id}.example", 80, id=id, **fields)


def test_each_sees_and_drains_what_the_other_registers(real, release, connect, name):
    old, client = release(real), connect(real)
    theirs, ours = full(name, "old"), full(name, "new")
    old(f"(mine := client.register({theirs!r})).wait_ready()")
    (registration := client.register(ours)).wait_ready()
    watcher = client.watch_service(name)

    def both_see(*, draining):
        expected = {each.id: attrs.evolve(each, draining=draining) for each in (ours, theirs)}
        reaches(watcher, expected)
        eventually(
            lambda: old(f"dict(client.watch_service({name!r}).snapshot())") == repr(expected)
        )

    both_see(draining=False)
    keys = f"[client.watch_service({name!r}).select(key=str(n)).id for n in range(200)]"
    assert old(keys) == repr([watcher.select(key=str(n)).id for n in range(200)])
    for order in ("drain", "undrain"):
        assert invoke(order, name, "old", "--url", real.url).returncode == 0
        old_command(order, name, "new", "--url", real.url)
        both_see(draining=order == "drain")
    old("mine.drain()")
    registration.drain()
    both_see(draining=True)


def test_a_new_process_takes_over_an_id_and_a_registrars_records(real, release, connect, name):
    old, client = release(real), connect(real)
    plain, owned = full(name, "plain"), full(name, "owned")
    old(f"(mine := client.register({plain!r})).wait_ready()")
    old(f"(registrar := client.registrar({name!r})).register({owned!r}).wait_ready()")
    watcher, everything = client.watch_service(name), {"owned": owned, "plain": plain}
    reaches(watcher, everything)
    becomes(client.register(plain), RegistrationState.VISIBLE)
    eventually(lambda: "SUPERSEDED" in old("mine.status.state"))
    old("registrar.close(deregister=False), client.close()")
    client.registrar(name)
    throughout(2 * TTL, lambda: dict(watcher.snapshot()) == everything)


def test_they_exclude_each_other_from_a_lock_and_an_election(real, release, connect, name):
    old, client = release(real), connect(real)
    lock = client.lock(name)
    assert old(f"(lock := client.lock({name!r})).acquire(5)") == "True" and not lock.acquire(1)
    first = int(old("lock.token"))
    assert old("lock.release()") == "True" and lock.acquire(5) and lock.token > first
    assert old("lock.acquire(1)") == "False"
    second = lock.token
    assert lock.release() and old("lock.acquire(5)") == "True" and int(old("lock.token")) > second
    old(f"(election := client.election('{name}-election', 'old'))")
    eventually(lambda: old("election.is_leader") == "True")
    election = client.election(f"{name}-election", "new")
    eventually(lambda: election.leader == "old")
    old("election.close()")
    eventually(lambda: election.is_leader)


def test_on_one_host_each_has_a_relay_of_its_own(real, host, release, connect, name):
    old = release(real, host.folder)
    watcher = connect(real, share=host.folder).watch_service(name)
    old(f"(api := client.watch_service({name!r})).wait_ready(30)")
    real.add_instance(name, "a")
    reaches(watcher, {"a"})
    eventually(lambda: old("len(api.snapshot()), api.status.shared") == "(1, True)")
    eventually(lambda: watcher.status.shared)
    throughout(
        TTL, lambda: watcher.status.state is State.LIVE and "LIVE" in old("api.status.state")
    )
    assert len(host.started) == len(host.relays) == len(relay.statuses(host.folder)) == 2
