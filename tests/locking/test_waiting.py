"""Waiting for a lock."""

import contextlib
import subprocess
import sys

from discovery._locking.claim import Claim
from testbed.cable import Cable, CountingCable
from tests.support.locks import leftovers, waiting
from tests.support.waiting import throughout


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


def test_a_wait_outlasts_an_outage_and_a_revoked_session(real, keep, pool, connect, name):
    cable = keep(Cable(real.kind, real.server))
    with connect(real).lock(name):
        waiter = waiting(pool, client := connect(cable), name)
        cable.cut()
        real.expire_session(client._runtime.get().locks.claims()[0].tenure.session)
    cable.mend()
    assert waiter.result(30).held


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
