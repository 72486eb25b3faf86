"""What only etcd does."""

import threading
import time

import grpc
import pytest
from etcd3 import etcdrpc

from discovery import AccessDenied, Instance, Refused, RegistrationState, State
from testbed.cable import Cable
from testbed.etcd import Etcd
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


def test_a_revoked_lease_is_one_change_however_many_keys_it_held(etcd, connect, name):
    lease = etcd.call("Lease", "LeaseGrant", etcdrpc.LeaseGrantRequest(TTL=60)).ID
    for page in range(30):
        keys = (f"{name}/{page}-{n}".encode() for n in range(100))
        puts = [{"request_put": {"key": key, "lease": lease}} for key in keys]
        etcd.call("KV", "Txn", etcdrpc.TxnRequest(success=puts))
    recorder = Recorder(connect(etcd).watch_prefix(name))
    etcd.expire_session(f"{lease:x}")
    eventually(lambda: recorder.steps)
    assert [len(change.snapshot) for change in recorder.changes] == [3000, 0]


def fill_up(etcd):
    with pytest.raises(grpc.RpcError, match="space exceeded"):
        for _ in range(1000):
            etcd.put("k/big", bytes(200_000))


def test_out_of_space_the_proofs_alone_keep_a_watcher_live(keep, connect):
    etcd = keep(Etcd(flags=["--quota-backend-bytes=1000000"]))
    fill_up(etcd)
    client = connect(etcd)
    watcher = client.watch_prefix("k/")
    watcher.wait_ready()
    becomes(client.session, State.LIVE)
    throughout(TTL * 1.2, lambda: watcher.status.state is client.session.status.state is State.LIVE)
    assert client.session.status.id is None
    with pytest.raises(Refused, match="NOSPACE"):
        client.put("k/more", b"1")
    registration = client.register(Instance("web", "127.0.0.1", 80))
    assert "NOSPACE" in str(eventually(lambda: registration.status.last_error))


def test_any_bytes_can_be_a_key_and_the_empty_prefix_is_everything(keep, connect):
    etcd = keep(Etcd())
    etcd.transact({b"\xff\xff1": b"1", b"\xfe": b"2"})
    client = connect(etcd)
    reaches(client.watch_prefix("\udcff\udcff"), {"\udcff\udcff1": b"1"})
    client.delete("\udcff\udcff1")
    reaches(client.watch_prefix(""), {"\udcfe": b"2"})


def test_out_of_space_a_registration_can_still_be_confirmed_and_withdrawn(keep, connect):
    etcd = keep(Etcd(flags=["--quota-backend-bytes=1000000"]))
    registration = connect(etcd).register(Instance("web", "127.0.0.1", 80))
    registration.wait_ready()
    fill_up(etcd)
    throughout(TTL * 1.2, lambda: registration.status.state is RegistrationState.VISIBLE)
    registration.close()
    assert etcd.version("web") == []


def test_a_forbidden_service_does_not_harm_the_other_registrations(keep, connect):
    etcd = keep(Etcd())
    etcd.secure(app=[("READWRITE", "/services/web/")])
    client = connect(etcd.url_for("app"))
    forbidden = client.register(Instance("db", "127.0.0.1", 80))
    with pytest.raises(AccessDenied, match="readwrite permission on the prefix '/services/db/'"):
        forbidden.wait_ready()
    with client.register(Instance("web", "127.0.0.1", 80)) as allowed:
        allowed.wait_ready()
    assert etcd.version("web") == []
    forbidden.close()
    eventually(lambda: not client.registrations)


def test_a_backup_does_not_bring_a_closed_registration_back_for_good(keep, connect):
    etcd = keep(Etcd())
    with connect(etcd, ttl=8).register(Instance("web", "127.0.0.1", 80)) as registration:
        registration.wait_ready()
        etcd.back_up()
    eventually(lambda: etcd.version("web") == [])
    etcd.restore()
    eventually(lambda: etcd.version("web") == [], within=8)


def test_a_blocked_listener_stalls_no_other_watch_and_bounds_what_waits(keep, connect, gate):
    etcd = keep(Etcd())
    cable = keep(Cable("etcd", etcd.server))
    client, blocked = connect(cable, ttl=60), threading.Event()
    slow, other = client.watch_prefix("slow/"), client.watch_prefix("other/")
    slow.subscribe(lambda change: change.snapshot and (blocked.set(), gate.wait(30)))
    other.wait_ready(), slow.wait_ready()
    etcd.put("slow/a", b"")
    eventually(blocked.is_set)
    for n in range(10):
        etcd.put("slow/a", bytes([n]) * 500_000)
    etcd.put("other/a", b"1")
    reaches(other, {"other/a": b"1"})
    assert cable.downloaded < 2 * 2**20 and cable.accepted == 1
    gate.set()
    reaches(slow, {"slow/a": b"\x09" * 500_000})


def test_a_stream_outlasts_a_lost_quorum_and_its_audits(keep, connect):
    etcd = keep(Etcd(3))
    survivor, others = etcd.leader(), etcd.followers()
    watcher = connect(etcd.url_of(survivor, *others), audit_interval=1.5 * TTL).watch_prefix("k/")
    watcher.wait_ready()
    stream = eventually(lambda: current_stream(watcher))
    for server in others:
        server.kill()
    becomes(watcher, State.STALE)
    throughout(TTL, lambda: current_stream(watcher) is stream)
    etcd.start()
    etcd.put("k/a", b"1")
    reaches(watcher, {"k/a": b"1"})
    becomes(watcher, State.LIVE)


def current_stream(watcher):
    follower = watcher._watch.get().loop.source._follower
    return follower and follower.stream


def test_a_token_from_after_a_restored_backup_is_given_up(keep, connect):
    """etcd does not refuse it, but waits for the index that it names."""
    etcd = keep(Etcd())
    etcd.secure(app=[("READWRITE", "k/")])
    etcd.back_up()
    for n in range(50):
        etcd.put("k/a", b"%d" % n)
    watcher = connect(etcd.url_for("app")).watch_prefix("k/")
    reaches(watcher, {"k/a": b"49"})
    etcd.restore()
    reaches(watcher, {}, within=3 * TTL)


def test_a_connection_that_a_nat_may_have_forgotten_is_not_used(etcd, keep, connect, name):
    cable = keep(Cable("etcd", etcd.server))
    client = connect(cable, ttl=1)
    client.put(name, b"1")
    cable.swallow()
    cable.mend()
    time.sleep(1.1)
    client.put(name, b"2")
    assert etcd.get(name).value == b"2"


def test_waiting_for_a_lock_costs_the_main_thread_no_connection(etcd, keep, connect, name):
    cable, other = keep(Cable("etcd", etcd.server)), connect(etcd).lock(name)
    lock, dials = connect(cable, ttl=10).lock(name), []
    for _ in range(3):
        other.acquire()
        threading.Timer(0.1, other.release).start()
        with lock:
            dials.append(cable.accepted)
    assert dials[0] == dials[-1]
