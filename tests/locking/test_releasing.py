"""Releasing and closing leave nothing behind, and misuse is an error."""

import contextlib
import subprocess
import sys
import time

import pytest

from discovery import (
    Client,
    Closed,
    ConfigError,
    LockError,
    Unavailable,
)
from testbed.cable import Cable
from tests.support.locks import leftovers, session_of, waiting
from tests.support.registries import File
from tests.support.waiting import eventually, throughout


@pytest.mark.parametrize("end", ["timeout", "lost reply", "close", "release in an outage"])
def test_nothing_is_left_behind(single, keep, pool, connect, end, monkeypatch):
    cable = keep(Cable(single.kind, single.server))
    client = connect(cable, ttl=30)
    if end in ("timeout", "close"):
        with connect(single).lock("n"):
            waiter = waiting(pool, client, "n", 1 if end == "timeout" else None)
            if end == "close":
                client.close()
                assert isinstance(waiter.exception(5), Closed)
            else:
                assert waiter.result(10) is False
    elif end == "lost reply":
        kind = type(keep(contextlib.closing(client.backend.connect(client.backend.endpoints[0]))))

        def applied_but_late(*arguments, contend=kind.contend):
            contend(*arguments)
            raise Unavailable("no answer")

        monkeypatch.setattr(kind, "contend", applied_but_late)
        with pytest.raises(Unavailable):
            client.lock("n").acquire(0.3)
    else:
        with client.lock("n"):
            cable.cut()
        assert leftovers(single)
        cable.mend()
    eventually(lambda: leftovers(single) == [], within=5)


def test_close_is_prompt_beside_a_frozen_registry(single, connect):
    client = connect(single)
    election, lock = client.election("e", "me"), client.lock("n")
    assert lock.acquire() and eventually(lambda: election.is_leader)
    single.server.freeze()
    started = time.monotonic()
    client.close()
    assert time.monotonic() - started < 2 and not (
        lock.held or election.is_leader or lock.release()
    )


FORKING = """
import contextlib, os, sys, discovery
client = discovery.Client(sys.argv[1])
election = client.election(sys.argv[2] + "-e", "parent")
while not election.is_leader:
    pass
with client.lock(sys.argv[2]) as lock:
    if (child := os.fork()) == 0:
        assert not (lock.held or lock.token) and "fork" in str(election.last_error)
        for field in ("is_leader", "leader", "token"):
            with contextlib.suppress(discovery.Closed):
                sys.exit(f"{field} is {getattr(election, field)}")
        assert not client.lock(sys.argv[2]).acquire(0)
        election.close()
    else:
        assert os.waitpid(child, 0)[1] == 0 and not client.lock(sys.argv[2]).acquire(0)
        assert lock.held and election.is_leader
if child:
    lock.acquire()  # and the exit releases it
"""


def test_a_forked_child_holds_nothing_and_an_exit_releases(real, connect, name):
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", FORKING, real.url, name], check=True, timeout=60
    )
    assert connect(real).lock(name).acquire(0) and connect(real).lock(f"{name}-e").acquire(0)


def test_misuse_gets_clear_errors(memory, connect, keep):
    client = connect(memory)
    with pytest.raises(LockError, match="not been acquired"):
        client.lock("n").release()
    with client.lock(" n ") as lock, pytest.raises(LockError, match="already"):
        assert not client.lock("n").acquire(0)
        lock.acquire()
    for name, cause in [
        ("", "non-empty"),
        (None, "non-empty"),
        ("a" * 513, "512"),
        ("a\0b", "printable"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            client.lock(name)
    with pytest.raises(ConfigError, match="candidate"):
        client.election("e", "")
    for url, cause in [
        ("consul://a", "between slashes"),
        ("consul://a?dc=eu", "own datacenter"),
        (keep(File()).url, "no locks"),
    ]:
        with pytest.raises(ConfigError, match=cause), Client(url) as other:
            other.lock("../n")


def test_a_session_that_is_taken_over_is_not_ended_for_its_earlier_claim(registry, connect, name):
    with (lock := connect(registry).lock(name)):
        keeper, old = lock._turns.get().holding
    with lock:
        assert session_of(lock) == old.tenure.session and lock.token > old.tenure.token
        keeper.leave(old, "as a renewal that was under way would", wait=False)
        throughout(1.5, lambda: lock.held)


def test_an_unexpected_error_reaches_the_caller_whose_next_try_goes_elsewhere(
    etcd, keep, connect, name
):
    """It may be the application's own, such as a task's time limit."""
    client = connect(f"{keep(Cable('etcd', etcd.server)).url},{etcd.server.address}")
    with client._runtime.get().locks.failover.use() as first:
        first.connection.open_lock_session = lambda ttl: 1 / 0
    with pytest.raises(ZeroDivisionError):
        client.lock(name).acquire(0)
    assert client.lock(name).acquire(0)
