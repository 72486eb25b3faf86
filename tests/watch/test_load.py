"""A healthy registry reads LIVE, however many watches there are and however slow the link is."""

import contextlib
import threading
from unittest import mock

import pytest

from discovery import AccessDenied, State, Unavailable
from discovery.backend import Overloaded, Prefix
from discovery.toolkit import Harness
from discovery_backends.transport.http1 import Http1Connection
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from testbed.meddlers import ConsulMeddler
from tests.support.waiting import TTL, becomes, eventually, reaches, repeating, throughout


def all_live(watchers):
    return lambda: all(watcher.status.state is State.LIVE for watcher in watchers)


def started(watchers):
    for watcher in watchers:
        _ = watcher.status
    eventually(all_live(watchers))
    return watchers


def test_a_hundred_watches_far_away(single, keep, connect):
    """Proofs that went one after the other would take twice `ttl`."""
    ttl = 2 * TTL  # on a busy machine, starting the cable's 200 threads would eat a shorter one
    cable = keep(Cable(single.kind, single.server))
    cable.slow(round_trip=ttl / 50)
    client = connect(cable, ttl=ttl)
    watchers = started([client.watch_prefix(f"k{n}/") for n in range(100)])
    with repeating(lambda n: single.put("unrelated", b"%d" % n), pause=0.1):
        throughout(2 * ttl, all_live(watchers))
    names = [thread.name for thread in threading.enumerate()]
    assert names.count("discovery-freshness") <= 8
    single.server.freeze()
    eventually(lambda: all(watcher.status.last_error for watcher in watchers), within=ttl)


def test_the_proofs_of_many_watches_share_a_round_trip(real, connect, name):
    client = connect(real)
    started([client.watch_prefix(f"{name}/{n}/") for n in range(16)])
    with client._runtime.get().failover.use() as link:
        # On etcd one probe serves every watch anyway, so it is the confirmations that add up.
        method = "confirm_many" if real.kind == "etcd" else "probe_many"
        spy = mock.Mock(wraps=getattr(link.connection, method))
        setattr(link.connection, method, spy)
    with repeating(lambda n: real.put(f"{name}/unrelated", b"%d" % n), pause=0.1) as writes:
        eventually(lambda: writes)
        eventually(lambda: any(len(call.args[0]) >= 8 for call in list(spy.call_args_list)))


def test_a_long_confirmation_holds_up_no_other_watch(memory, connect, gate):
    memory.transact({f"large{n}/{key}": b"" for n in range(10) for key in range(1000)})
    client = connect(memory, ttl=1)
    large = started([client.watch_prefix(f"large{n}/") for n in range(10)])
    small = started([client.watch_prefix("small/")])
    with client._runtime.get().failover.use() as link:
        confirm = link.connection.confirm
    link.connection.confirm = lambda target, position: (
        (target == Prefix("small/") or gate.wait()) and confirm(target, position)
    )
    with repeating(lambda n: memory.put("unrelated", b"%d" % n), pause=0.05):
        throughout(2, all_live(small))
    assert large[0].status.state is State.STALE
    assert "no freshness proof has been completed" in str(large[0].status.last_error)


def test_proofs_go_on_during_a_long_audit(memory, connect, gate):
    client, auditing = connect(memory, ttl=1, audit_interval=0.2), threading.Event()
    (watcher,) = started([client.watch_prefix("k/")])
    with client._runtime.get().failover.use() as link:
        audit = link.connection.audit
    link.connection.audit = lambda *a, **k: (auditing.set(), gate.wait(), audit(*a, **k))[2]
    eventually(auditing.is_set)
    memory.put("unrelated", b"1")
    throughout(1.5, all_live([watcher]))
    memory.put("k/a", b"1")
    becomes(watcher, State.STALE, within=1.1)
    gate.set()
    reaches(watcher, {"k/a": b"1"})
    assert watcher.status.repairs == 0


def test_one_denied_watch_does_not_spoil_its_batch(keep, connect):
    etcd = keep(Etcd())
    etcd.secure(app=[("READ", f"k{n}/") for n in range(6)])
    client = connect(etcd.url_for("app"))
    denied, *others = started([client.watch_prefix(f"k{n}/") for n in range(6)])
    keep(repeating(lambda n: etcd.put("unrelated", b"%d" % n), pause=0.1))
    etcd.revoke("app", "k0/")
    throughout(TTL * 1.5, all_live(others))
    assert denied.status.state is State.STALE
    assert isinstance(denied.status.last_error, AccessDenied)


@pytest.mark.parametrize(("count", "size"), [(5000, 150), (40, 20_000), (1, 300_000)])
def test_an_etcd_read_that_makes_progress_is_finished(keep, connect, count, size):
    etcd = keep(Etcd())
    etcd.fill({f"k/{n:05}": bytes(size) for n in range(count)})
    cable = keep(Cable("etcd", etcd.server))
    cable.slow(rate=200_000)
    watcher = connect(cable).watch_prefix("k/")
    watcher.wait_ready(60)
    assert len(watcher.snapshot()) == count
    becomes(watcher, State.LIVE, within=TTL)
    etcd.server.freeze()
    assert "did not answer in time" in str(eventually(lambda: watcher.status.last_error, TTL))


def test_a_consul_reply_that_makes_progress_is_finished(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    consul.put(name, bytes(200_000))
    cable = keep(Cable("consul", proxy))
    cable.slow(rate=100_000)  # it needs longer than six of its timeouts
    watcher = connect(cable, ttl=1).watch_prefix(name)
    watcher.wait_ready(30)
    assert watcher.status.resyncs == 0


def test_on_a_slow_link_consul_is_asked_to_compress(consul, keep, connect, name):
    for n in range(4):
        consul.put(f"{name}/{n}", bytes(380_000))
    cable = keep(Cable("consul", consul.server))
    connect(cable).watch_prefix(name).wait_ready()
    assert cable.downloaded > 2_000_000
    cable.slow(rate=300_000)
    cable.downloaded = 0
    (watcher,) = started([connect(cable).watch_prefix(name)])
    assert cable.downloaded < 1_000_000 and len(watcher.snapshot()) == 4


def test_audits_use_up_none_of_an_agents_connections(keep, connect, caplog):
    """A query that is cut short holds its slot, whereas an idle connection that closes frees it.

    Beside its watches' own, a client may have 10 idle connections, 8 for proofs and 1 to renew.
    """
    consul = keep(Consul(limits={"http_max_conns_per_client": 50}))
    cable = keep(Cable("consul", consul.server))
    client = connect(cable, audit_interval=2)
    watchers = started([client.watch_service(f"s{n}") for n in range(30)])
    at_first = cable.accepted
    with mock.patch.object(
        Http1Connection, "interrupt", autospec=True, side_effect=Http1Connection.interrupt
    ) as cut_short:
        throughout(5, all_live(watchers))  # in which there are over 60 audits
    assert cut_short.call_count == 0 and "turns new connections away" not in caplog.text
    assert cable.accepted - at_first < 60, "each audit has dialed"
    assert {watcher.status.resumes for watcher in watchers} == {0}


@pytest.mark.parametrize("says_so", [True, False])
def test_a_proxy_may_close_a_connection_in_the_middle_of_a_batch(consul, keep, connect, says_so):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.requests_per_connection, proxy.announces_close = 3, says_so
    backend = connect(proxy).backend
    connection = backend.connect(backend.endpoints[0])
    assert len(connection.probe_many([Prefix(f"k{n}/") for n in range(10)])) == 10
    assert proxy.accepted == 4
    connection.close()


def test_a_batch_stops_when_the_agent_asks_for_fewer_requests(consul, keep, connect):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.requests_per_connection, proxy.meddle = 1, lambda *reply: (429, {}, b"slow down")
    backend = connect(proxy).backend
    with contextlib.closing(backend.connect(backend.endpoints[0])) as c, pytest.raises(Overloaded):
        c.probe_many([Prefix(f"k{n}/") for n in range(10)])
    assert proxy.accepted == 1


def test_stale_always_says_why(memory, connect, tmp_path):
    client = connect(memory, cache_dir=tmp_path)
    (watcher,) = started([client.watch_prefix("k/")])
    becomes(client.session, State.LIVE)
    eventually(lambda: list(tmp_path.glob("[!.]*")))
    with memory.store.changed:  # every request waits, and none fails
        Harness(client).backdate(TTL)
        cached = connect(memory, cache_dir=tmp_path, ready_timeout=0.2).watch_prefix("k/")
        cached.wait_ready()
        for subject, cause in ((watcher, "proof"), (client.session, "heartbeat"), (cached, "disk")):
            status = subject.status
            assert status.state is State.STALE and cause in str(status.last_error)
            assert isinstance(status.last_error, Unavailable)
