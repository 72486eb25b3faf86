"""Locks and elections on real servers, beside those servers' own programs."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from etcd3 import etcdrpc

from discovery import (
    AccessDenied,
    Client,
    Closed,
    ConfigError,
    Instance,
    Leadership,
    LockError,
    LockLost,
    Refused,
    RegistrationState,
    Unavailable,
)
from discovery._cli.local.cluster import find_program
from discovery._cli.local.http import request
from discovery._locking.claim import Claim
from testbed.cable import Cable, CountingCable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import DISCOVERY, prints, run, running
from tests.support.registries import File
from tests.support.waiting import TTL, eventually, throughout
from tests.support.webservers import EXAMPLES, WebServer, gunicorn


def session_of(lock):
    return lock._turns.get().holding[1].tenure.session


def leftovers(registry):
    """Its keys, and all sessions. For a registry of the test's own."""
    if registry.kind == "consul":
        keys = request(registry.server.port, "/v1/kv/?keys")[1]
        return [*json.loads(keys or "[]"), *registry.query("/v1/session/list")]
    keys = registry.call("KV", "Range", etcdrpc.RangeRequest(key=b"\0", range_end=b"\0")).kvs
    return [*keys, *etcdctl(registry, "lease", "list").stdout.splitlines()[1:]]


def etcdctl_command(etcd, *arguments):
    program = Path(find_program("etcd")).with_name("etcdctl")
    return [
        program if program.exists() else "etcdctl",
        f"--endpoints={etcd.server.address}",
        *arguments,
    ]


def etcdctl(etcd, *arguments):
    return subprocess.run(
        etcdctl_command(etcd, *arguments), capture_output=True, text=True, timeout=30, check=True
    )


@pytest.fixture
def pool(keep):
    return keep(ThreadPoolExecutor(8))


def waiting(pool, client, name, timeout=60):
    """A future of the lock, once its waiter is blocked on a stream."""
    lock, keeper = client.lock(name), client._runtime.get().locks
    before = set(keeper.claims())
    future = pool.submit(lambda: lock.acquire(timeout) and lock)
    eventually(lambda: any(claim._stream for claim in set(keeper.claims()) - before))
    return future


@pytest.mark.parametrize("fault", ["cut", "swallow"])
def test_a_holder_that_is_cut_off_knows_before_anyone_else_acquires(
    real, keep, pool, connect, name, fault
):
    cable = keep(Cable(real.kind, real.server))
    with (
        pytest.raises(LockLost, match="not confirmed it in time"),
        connect(cable).lock(name) as lock,
    ):
        token, rival = lock.token, waiting(pool, connect(real), name)
        getattr(cable, fault)()
        if real.kind == "consul":  # as when its node leaves. Expiry would take 20 s.
            real.expire_session(session_of(lock))
        won = rival.result()
        assert not lock.held and won.held and won.token > token == lock.token
        cable.mend()
        throughout(TTL / 3, lambda: not lock.held)
    assert won.held and lock.token is None


def test_a_holder_that_was_suspended_reads_false_at_once(etcd, keep, connect, name):
    program = (
        "import discovery, sys; lock = discovery.Client(sys.argv[1], ttl=2).lock(sys.argv[2]);"
        " print(lock.acquire(), flush=True); input(); print('held:', lock.held)"
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": None}  # its warning may come in mid-line
    process = keep(running([sys.executable, "-c", program, etcd.url, name], **pipes))
    prints(process, "True")
    process.send_signal(signal.SIGSTOP)
    assert connect(etcd).lock(name).acquire(30)
    process.stdin.write("\n")
    process.stdin.flush()
    process.send_signal(signal.SIGCONT)
    assert prints(process, "held:") == "held: False\n"


@pytest.mark.parametrize("how", ["delete", "revoke"])
def test_an_outside_removal_is_noticed_and_costs_no_registration(registry, connect, name, how):
    def remove():
        key = f"{name}/.lock" if registry.kind == "consul" else f"{name}/{session_of(lock)}"
        registry.delete(key) if how == "delete" else registry.expire_session(session_of(lock))

    client = connect(registry)
    (registration := client.register(Instance(name, "h", 80))).wait_ready()
    with pytest.raises(KeyError), client.lock(name) as lock:
        first = lock.token
        remove()
        eventually(lambda: not lock.held, within=TTL)
        raise KeyError
    assert registration.status.state is RegistrationState.VISIBLE
    with pytest.raises(LockLost, match="revoked"), lock:
        assert lock.token > first
        remove()  # and the block ends before any renewal
    assert client.session.status.expirations == 0


def test_on_etcd_waiters_are_served_in_order_and_a_release_wakes_one(
    etcd, pool, connect, name, monkeypatch
):
    client, looks = connect(etcd, ttl=60), []
    (held := client.lock(name)).acquire()
    waiters = [waiting(pool, client, name) for _ in range(5)]
    refresh = Claim.refresh
    monkeypatch.setattr(
        Claim, "refresh", lambda claim, link: (looks.append(claim), refresh(claim, link))
    )
    for number, waiter in enumerate(waiters, 1):
        held.release()
        held = waiter.result(10)
        assert len(looks) == number


def test_waiting_does_not_poll(real, keep, pool, connect, name):
    cable = keep(CountingCable(real.kind, real.server))
    with connect(real).lock(name):
        waiter, before = waiting(pool, connect(cable, ttl=60), name), cable.requests
        throughout(1.5, lambda: cable.requests <= before + 1)
    assert waiter.result(5).held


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


def test_a_wait_outlasts_an_outage_and_a_revoked_session(real, keep, pool, connect, name):
    cable = keep(Cable(real.kind, real.server))
    with connect(real).lock(name):
        waiter = waiting(pool, client := connect(cable), name)
        cable.cut()
        real.expire_session(client._runtime.get().locks.claims()[0].tenure.session)
    cable.mend()
    assert waiter.result(30).held


def test_a_lock_outlasts_the_loss_of_its_server(trio, connect):
    first, second = trio.followers()
    with connect(trio.url_of(first, second)).lock("n") as lock:
        first.freeze()
        throughout(TTL * 1.5, lambda: lock.held)


def test_a_listener_hears_of_a_loss_on_time_and_the_campaign_goes_on(single, connect):
    election, heard = connect(single).election("e", "me"), []
    observer = connect(single).election("e")
    election.subscribe(heard.append)
    token = eventually(lambda: heard and heard[-1].token)
    eventually(lambda: observer.leader == "me")
    (server := single.server).freeze()
    eventually(lambda: heard[-1] == Leadership(), within=TTL)
    eventually(lambda: observer.leader is None, within=TTL / 2)
    assert not election.is_leader and isinstance(election.last_error, Unavailable)
    server.thaw()
    assert eventually(lambda: heard[-1].token) > token
    eventually(lambda: observer.leader == "me" and election.last_error is None)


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


@pytest.mark.parametrize(
    ("program", "spelling"),
    [
        ("etcdctl lock", "{}"),
        ("etcdctl lock", "/{}/"),
        ("etcdctl elect", "{}"),
        ("consul lock", "{}"),
        ("consul lock", "/{}//a/"),
    ],
)
def test_the_registries_own_programs_exclude_and_are_excluded(
    shared, keep, connect, name, program, spelling
):
    name = spelling.format(name)
    registry = shared["consul" if "consul" in program else "etcd"]
    if program == "consul lock":
        command = [
            find_program("consul"),
            "lock",
            f"-http-addr={registry.server.address}",
            name,
            "echo theirs; exec sleep 60",
        ]
        sign = "theirs"
    else:
        verb = program.split()[1]
        command, sign = (
            etcdctl_command(registry, verb, name, *["theirs"] * (verb == "elect")),
            f"{name}/",
        )
    client = connect(registry)
    with client.lock(name):
        process = keep(running(command))
        throughout(1.5, lambda: process.lines == [])
    prints(process, sign)
    election = client.election(name, "ours")
    assert not client.lock(name).acquire(0.5) and not election.is_leader
    eventually(lambda: election.leader == ("theirs" if "elect" in program else ""))
    process.terminate()
    eventually(lambda: election.is_leader, within=10)
    if program == "etcdctl elect":
        prints(keep(running(etcdctl_command(registry, "elect", "-l", name))), "ours")


def test_other_keys_and_locks_under_a_name_do_not_contend(registry, connect, name):
    client = connect(registry)
    registry.put(f"{name}/config", b"1")
    with client.lock(f"{name}/nightly"), client.lock(f"{name}2"):
        assert client.lock(name).acquire(0)


def test_on_consul_a_key_that_is_no_lock_is_left_alone(consul, connect, name):
    consul.put(f"{name}/.lock", b"mine")
    with pytest.raises(Refused, match="no lock"):
        connect(consul).lock(name).acquire()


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


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_the_documented_rights_suffice_and_missing_ones_are_named(kind, keep, connect):
    if kind == "etcd":
        (registry := keep(Etcd())).secure(app=[("READWRITE", "n/")], reader=[("READ", "n/")])
        app, reader = connect(registry.url_for("app")), connect(registry.url_for("reader"))
    else:
        registry = keep(Consul.secured())
        rules = 'session_prefix "" {{ policy = "write" }}\nkey_prefix "n/" {{ policy = "{}" }}'
        app, reader = (
            connect(registry, token=registry.token(rules.format(each)))
            for each in ("write", "read")
        )
        with pytest.raises(AccessDenied, match="session:write"):
            connect(registry).lock("n").acquire()
    for client, name in [(reader, "n"), (app, "other")]:
        with pytest.raises(AccessDenied, match=f"write.* on the prefix '{name}/'"):
            client.lock(name).acquire()
    denied, observer = app.election("other"), reader.election("n")
    eventually(lambda: isinstance(denied.last_error, AccessDenied))
    app.election("n", "me")
    eventually(lambda: observer.leader == "me")


def test_the_memory_registry_can_take_a_lock_away(discovery_registry):
    client = discovery_registry.client(ttl=60)
    with pytest.raises(LockLost), client.lock("n") as lock:
        discovery_registry.revoke_lock("n")
        assert not lock.held
    first, heard = client.election("e", "first"), []
    eventually(lambda: first.is_leader)
    second = client.election("e", "second")
    eventually(lambda: second.leader)
    discovery_registry.revoke_lock("e")
    assert not first.is_leader and eventually(lambda: second.is_leader)
    second.subscribe(heard.append)
    with discovery_registry.outage():
        assert not second.is_leader and eventually(lambda: heard[-1:] == [Leadership()])
    with pytest.raises(ConfigError, match="nobody"):
        discovery_registry.revoke_lock("n")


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


def test_the_command_says_once_whom_it_waits_for(real, keep, connect, name):
    with connect(real).lock(name):
        options = [f"--url={real.url}", f"--ttl={TTL}"]
        process = keep(running([*DISCOVERY, "lock", name, *options, "--", "true"]))
        assert f":{os.getpid()}' holds" in prints(process, "waiting for the lock")
        throughout(TTL, lambda: sum("holds" in line for line in process.lines) == 1)
    assert process.wait(30) == 0


@pytest.mark.parametrize("end", ["loss", "signal"])
def test_the_command_is_stopped_when_the_lock_is_lost(real, keep, connect, name, end):
    cable = keep(Cable(real.kind, real.server))
    script = (
        "(trap '' TERM; exec sleep 60) & echo $!; wait"
        if end == "loss"
        else "sleep 60 & echo $!; wait"
    )
    options = [f"--url={cable.url}", f"--ttl={TTL}", "--json"]
    process = keep(running([*DISCOVERY, "lock", name, *options, "--", "sh", "-c", script]))
    child = psutil.Process(int(eventually(lambda: process.lines[1:])[0]))
    assert json.loads(process.lines[0])["token"] > 0
    process.send_signal(signal.SIGTSTP)
    cable.swallow() if end == "loss" else process.terminate()
    assert process.wait(30) == (76 if end == "loss" else 143)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert end == "loss" or connect(real).lock(name).acquire(0)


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


def test_a_session_that_is_taken_over_is_not_ended_for_its_earlier_claim(registry, connect, name):
    with (lock := connect(registry).lock(name)):
        keeper, old = lock._turns.get().holding
    with lock:
        assert session_of(lock) == old.tenure.session and lock.token > old.tenure.token
        keeper.leave(old, "as a renewal that was under way would", wait=False)
        throughout(1.5, lambda: lock.held)


INTERRUPTED = """
import signal, sys, discovery
client = discovery.Client(sys.argv[1], ttl=3)
signal.signal(signal.SIGALRM, signal.default_int_handler)
with discovery.Client(sys.argv[1]).lock(sys.argv[2]):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1)
        client.lock(sys.argv[2]).acquire()
    except KeyboardInterrupt:
        pass
assert client.lock(sys.argv[2]).acquire(2)
for round in range(8):
    election = client.election(f"{sys.argv[2]}-{round}", "me")
    while not election.is_leader:
        pass
    closed = []
    signal.signal(signal.SIGALRM, lambda *_: closed.append(election.close()))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while not closed:
        election.is_leader
    assert not election.is_leader
"""


def test_a_signal_may_interrupt_a_wait_or_close_an_election(real, name):
    subprocess.run([sys.executable, "-c", INTERRUPTED, real.url, name], check=True, timeout=60)


def test_a_claim_that_ends_while_its_session_opens_does_not_contend(single, connect, keep):
    keeper = (client := connect(single, ttl=30))._runtime.get().locks
    claim = keeper.claim("n", b"")
    connection = keep(contextlib.closing(client.backend.connect(client.backend.endpoints[0])))

    def late(ttl, open_session=connection.open_lock_session):
        keeper.leave(claim, "the client was closed", wait=False)
        return open_session(ttl)

    connection.open_lock_session = late
    claim.refresh(connection)
    assert leftovers(single) == []


def test_a_long_ttl_does_not_keep_a_dead_holders_consul_session(consul, connect, name):
    with connect(consul, ttl=600).lock(name):
        (pair,) = consul.query(f"/v1/kv/{name}/.lock")
        (session,) = consul.query(f"/v1/session/info/{pair['Session']}")
    assert session["TTL"] == "60s"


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
