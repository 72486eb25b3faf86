"""`get`, `update` and `write`."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from etcd3 import etcdrpc

from discovery import (
    AccessDenied,
    ConfigError,
    LockError,
    LockLost,
    OutcomeUnknown,
    Refused,
    Unavailable,
)
from discovery.backend import Overloaded
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import invoke, prints, running
from tests.support.waiting import TTL, eventually


def increment(old):
    return str(int(old or 0) + 1)


@pytest.fixture
def sabotage(monkeypatch):
    """The client's next commit is replaced by `act(send)`, where `send` makes the real one."""

    def sabotage(client, act):
        kind = type(connection := client.backend.connect(client.backend.endpoints[0]))
        connection.close()

        def once(*arguments, commit=kind.commit):
            monkeypatch.setattr(kind, "commit", commit)
            return act(lambda: commit(*arguments))

        monkeypatch.setattr(kind, "commit", once)

    return sabotage


def lost(*steps):
    def act(send):
        for step in steps:
            send() if step == "sent" else step()
        raise Unavailable("the link broke.")

    return act


@pytest.mark.parametrize("key", ["a b", "a?x=1&y", "é#%2F", "a/", "a:b"])
def test_a_key_stays_text(registry, connect, name, key):
    client, key = connect(registry), f"{name}/{key}"
    assert client.update(key, increment) == client.get(key) == b"1"
    client.write({key: b"\xff"})
    assert dict(client.watch_prefix(f"{name}/").snapshot()) == {key: b"\xff"}


def test_a_change_that_alters_nothing_or_raises_writes_nothing(registry, connect, name):
    client = connect(registry)
    assert client.update(name, lambda old: old) is None
    client.put(name, "1")
    with pytest.raises(ZeroDivisionError):
        client.update(name, lambda old: 1 / 0)
    with pytest.raises(ConfigError, match="must be bytes or str"):
        client.update(name, lambda old: 2)
    with pytest.raises(ConfigError, match="must be bytes or str"):
        client.write({name: "2", f"{name}-b": 3})
    assert client.get(name) == b"1"


def test_an_update_that_always_loses_ends_at_its_timeout(registry, connect, name):
    client, started = connect(registry), time.monotonic()
    with pytest.raises(Unavailable, match="others kept changing"):
        client.update(name, lambda old: client.put(name, str(time.time())) or "mine", timeout=0.3)
    assert 0.3 <= time.monotonic() - started < TTL and client.get(name) != b"mine"


def test_an_update_waits_out_an_outage_and_a_refusal_for_load(memory, connect, sabotage):
    def overloaded(send):
        client.put("n", "5")
        raise Overloaded("later")

    sabotage(client := connect(memory), overloaded)
    assert client.update("n", increment) == b"6"
    memory.stop()
    with pytest.raises(Unavailable, match="is down"):
        client.update("n", increment, timeout=0.1)


def test_a_request_that_was_lost_on_its_way_is_sent_again(registry, connect, name, sabotage):
    (client := connect(registry)).put(name, "1")
    sabotage(client, lost())
    assert client.update(name, increment) == client.get(name) == b"2"


@pytest.mark.parametrize("case", ["applied", "rival", "made and deleted", "then down"])
def test_an_outcome_that_cannot_be_found_out_is_not_guessed(
    registry, connect, name, sabotage, case
):
    client, rival = connect(registry), connect(registry)
    client.write({name: None if case == "made and deleted" else "1"})
    steps, expected = {
        "applied": (["sent"], b"2"),
        "rival": ([lambda: rival.put(name, "2")], b"2"),
        "made and deleted": (["sent", lambda: rival.delete(name)], None),
        "then down": (["sent", client.close], b"2"),
    }[case]
    sabotage(client, lost(*steps))
    with pytest.raises(OutcomeUnknown, match="may or may not have been applied") as caught:
        client.update(name, increment)
    assert rival.get(name) == expected and not isinstance(caught.value, Unavailable)


def test_a_reply_that_a_real_link_loses_is_not_applied_twice(real, keep, connect, name):
    def change(old):
        cable.slow(replies=TTL / 2)
        threading.Timer(TTL / 6, cable.slow).start()
        return increment(old)

    client = connect(cable := keep(Cable(real.kind, real.server)))
    with pytest.raises(OutcomeUnknown):
        client.update(name, change)
    assert connect(real).get(name) == b"1"


def test_an_update_keeps_a_keys_lease(etcd, connect, name):
    lease = etcd.call("Lease", "LeaseGrant", etcdrpc.LeaseGrantRequest(TTL=60)).ID
    etcd.call("KV", "Put", etcdrpc.PutRequest(key=name.encode(), value=b"1", lease=lease))
    assert connect(etcd).update(name, increment) == b"2" and etcd.get(name).lease == lease


COUNTER = """
import json, sys, discovery
client, got, unknown = discovery.Client(sys.argv[1], ttl=3), [], 0

def change(old):
    global before
    before = int(old or 0)
    return str(min(before + 1, 1000))

while True:
    try:
        new = int(client.update("n", change, timeout=60))
    except discovery.OutcomeUnknown:
        unknown += 1
        continue
    if new == before:
        break
    got.append(new)
print(json.dumps([got, unknown]))
"""


def test_four_processes_count_to_a_thousand_through_a_change_of_leader(trio, keep, connect):
    command = [sys.executable, "-c", COUNTER, trio.url]
    processes = [keep(running(command)) for _ in range(4)]
    client = connect(trio)
    eventually(lambda: int(client.get("n") or 0) > 100)
    trio.leader().kill()
    assert [each.wait(100) for each in processes] == [0] * 4
    results = [json.loads(prints(each, "[")) for each in processes]
    numbers = [number for got, _ in results for number in got]
    unknown = sum(count for _, count in results)
    assert len(set(numbers)) == len(numbers) and client.get("n") == b"1000"
    assert len(numbers) <= 1000 <= len(numbers) + unknown and unknown <= 12


@pytest.mark.parametrize("excess", ["keys", "bytes"])
def test_a_write_past_the_servers_limit_is_refused_whole(real, connect, name, excess):
    count, size = (200, 1) if excess == "keys" else (40, 60_000)
    with pytest.raises(Refused):
        connect(real).write({f"{name}/{n}": b"x" * size for n in range(count)})
    assert not connect(real).watch_prefix(f"{name}/").snapshot()


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_a_denied_key_is_never_missing_and_fails_the_whole_write(kind, keep, connect):
    if kind == "etcd":
        (server := keep(Etcd())).secure(app=[("READWRITE", "app/")])
        client = connect(server.url_for("app"))
    else:
        server = keep(Consul.secured())
        client = connect(server.url, token=server.token('key_prefix "app/" { policy = "write" }'))
    for use in (lambda: client.get("other"), lambda: client.write({"app/a": "1", "other": "1"})):
        with pytest.raises(AccessDenied):
            use()
    assert client.get("app/a") is None


HOLDER = """
import sys, discovery
from discovery._locking import tenure
tenure.is_held = lambda *unused: True  # as if it were paused just after it had read `held`
client, name = discovery.Client(sys.argv[1], ttl=2), sys.argv[2]
(lock := client.lock(name)).acquire()
client.write({name + "-data": "first"}, lock=lock)
client._runtime.get().locks.renewer.submit = lambda task: None
print("holding", flush=True)
sys.stdin.readline()
try:
    client.write({name + "-data": "late"}, lock=lock)
except discovery.LockLost as error:
    print(error, flush=True)
"""


def test_the_registry_refuses_the_write_of_a_holder_that_was_paused(real, keep, connect, name):
    command = [sys.executable, "-c", HOLDER, real.url, name]
    prints(holder := keep(running(command, stdin=subprocess.PIPE)), "holding")
    holder.send_signal(signal.SIGSTOP)
    client = connect(real)
    if real.kind == "consul":  # whose session would take over 20 s to expire
        client.delete(f"{name}/.lock")
    with client.lock(name) as lock:
        client.write({f"{name}-data": "second"}, lock=lock)
        holder.send_signal(signal.SIGCONT)
        print(file=holder.stdin, flush=True)
        prints(holder, "is no longer held")
    assert client.get(f"{name}-data") == b"second"


def test_a_late_write_of_an_earlier_hold_is_refused_in_the_next(registry, connect, name, sabotage):
    client = connect(registry)
    (lock := client.lock(name)).acquire()
    sabotage(client, lambda send: lock.release() and lock.acquire() and send())
    with pytest.raises(LockLost, match="nothing was written"):
        client.write({f"{name}-data": "late"}, lock=lock)
    assert client.get(f"{name}-data") is None and lock.release()


def test_a_write_fails_over_but_is_never_sent_twice(etcd, connect, name, sabotage):
    client = connect(f"etcd://127.0.0.1:1,{etcd.server.address},localhost:{etcd.server.port}")
    client.write({name: "1"})
    sabotage(client, lost("sent", lambda: etcd.put(name, b"later")))
    with pytest.raises(OutcomeUnknown):
        client.write({name: "2"})
    assert client.get(name) == b"later"
    with pytest.raises(Unavailable):
        connect("etcd://127.0.0.1:1").write({name: "3"})


def test_refused_means_unwritten_even_when_etcd_runs_out_of_space(keep, connect):
    client, refused = connect(keep(Etcd(flags=["--quota-backend-bytes=500000"]))), []

    def fill(thread):
        for key in (f"{thread}/{n}" for n in range(200)):
            try:
                client.update(key, lambda old: b"x" * 20_000)
            except Refused:
                return refused.append(key)
            except OutcomeUnknown:
                pass
        return None

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(fill, range(16)))
    assert [client.get(key) for key in refused] == [None] * 16


def test_an_update_keeps_a_keys_flags(consul, connect, name):
    consul.http("PUT", f"/v1/kv/{name}?flags=42", b"1")
    assert connect(consul).update(name, increment) == b"2"
    assert consul.query(f"/v1/kv/{name}")[0]["Flags"] == 42


def test_lock_takes_only_a_lock_that_was_acquired(memory, connect):
    client = connect(memory)
    with ThreadPoolExecutor(1) as pool:
        pool.submit((anothers := client.lock("b")).acquire)
    for lock, error in [(client.lock("a"), LockError), (anothers, LockError), ("a", ConfigError)]:
        with pytest.raises(error):
            client.write({"k": "v"}, lock=lock)
    assert client.get("k") is None


def test_the_commands_write_all_or_nothing_and_print_a_value_as_it_is(etcd, name):
    def run(*arguments):
        return invoke(*arguments, "--url", etcd.url)

    a, b = f"{name}/a", f"{name}/b"
    assert run("write", f"{a}=x=1\x1b[2J\n", f"{b}=").returncode == 0
    assert (run("get", a).stdout, run("get", b).returncode) == ("x=1\x1b[2J\n", 0)
    for mistake in [(f"{a}=2", "s3cret"), (f"{a}=2", f"{a}=3"), (f"{a}=2", "--delete", a), ()]:
        refusal = run("write", *mistake)
        assert refusal.returncode == 2 and "s3cret" not in refusal.stderr
    assert run("write", "--delete", b, f"{a}=2").returncode == 0
    assert json.loads(run("get", a, "--json").stdout) == {"key": a, "value": "2"}
    assert (run("get", b).returncode, run("get", b).stdout) == (1, "")
