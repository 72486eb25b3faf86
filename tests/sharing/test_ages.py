"""An age is never understated, and the registry's errors arrive as themselves."""

import signal
import time
from unittest import mock

import pytest

from discovery import AccessDenied, NotReady, State, Unavailable, relay
from discovery._sharing.control import Control
from discovery._sharing.protocol import Time, Welcome
from discovery._threads import now
from discovery._watch.proof import Mark, Phase, Proof
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import DISCOVERY, prints, running
from tests.support.sharing import Worker, goes
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout


@pytest.mark.parametrize("fault", ["cut", "swallow"])
def test_an_outage_shows_through_a_relay_that_is_not_abandoned(real, keep, share, name, fault):
    cable = keep(Cable(real.kind, real.server))
    client = share(cable)
    recorder = Recorder(watcher := client.watch_prefix(name))
    becomes(client.session, State.LIVE)
    getattr(cable, fault)()
    time.sleep(0.1)  # for an answer that was on its way
    cut_at = now()
    real.put(name, b"1")

    def is_honest(watcher):
        least = now() - cut_at
        return (status := watcher.status).shared and status.age >= least

    throughout(TTL + 0.2, lambda: is_honest(watcher))
    assert (watcher.status.state, client.session.status.state) == (State.STALE, State.STALE)
    assert isinstance(error := watcher.status.last_error, Unavailable)
    assert cable.address in str(error)

    newcomer = share(cable).watch_prefix(name)
    assert newcomer.snapshot() == {} and is_honest(newcomer)
    assert cable.address in str(newcomer.status.last_error)
    with pytest.raises(NotReady, match=cable.address):
        client.watch_prefix(f"{name}/unknown").wait_ready(TTL)
    cable.mend()
    for each in (watcher, newcomer):
        reaches(each, {name: b"1"}, within=TTL)
    eventually(lambda: recorder.states == [State.LIVE, State.STALE, State.LIVE])
    eventually(lambda: watcher.status.resumes == 1)


def test_proofs_that_waited_in_a_socket_are_as_old_as_they_are(real, keep, host, name):
    worker = Worker(keep, real.url, host.folder, name)
    eventually(worker.is_shared)
    worker.ask("(ages := [], store := watcher._watch.get().store)")
    worker.ask("store.observe(observer := discovery._watch.Observer())")
    worker.ask("setattr(observer, 'refreshed', lambda: ages.append(store.status()))")
    worker.process.send_signal(signal.SIGSTOP)
    time.sleep(TTL / 2)  # proofs pile up
    host.relay.suspend()
    worker.tell("len(ages)")
    time.sleep(TTL)
    worker.process.send_signal(signal.SIGCONT)
    worker.answer()
    eventually(lambda: worker.ask("not watcher.status.shared") == "True")
    heard = eval(worker.ask("[s.age for s in ages if s.shared]"))
    assert len(late := [age for age in heard if age > TTL]) >= 2 and heard[-len(late) :] == late


@pytest.mark.parametrize("clock", ["behind", "ahead"])
def test_a_relay_on_another_clock(etcd, keep, host, share, name, clock):
    """As in another time namespace, where a clock can start again at zero, but not below it."""
    shift = -now() if clock == "behind" else 1000
    cable = keep(Cable("etcd", etcd.server))
    program = (
        "import time; real = time.clock_gettime;"
        f" time.clock_gettime = lambda clock: real(clock) + {shift};"
        " from discovery._cli import main; main()"
    )
    command = [DISCOVERY[0], "-c", program, "relay", f"--url={cable.url}", f"--share={host.folder}"]
    prints(keep(running(command)), "relaying")
    goes(watcher := share(cable).watch_prefix(name), "shared")
    throughout(TTL * 1.2, lambda: 0 < watcher.status.age < TTL)  # outlasts the first proof
    assert 0 < relay.statuses(host.folder)[0].watches[0].status.age < TTL
    cable.swallow()
    becomes(watcher, State.STALE, within=TTL + 0.1)
    assert watcher.status.shared and not host.started


def test_a_slow_greeting_overstates_ages_only_until_the_clocks_are_compared_again():
    ahead, asked = 500, now() - 2
    control = Control(None, None, Welcome(now() + ahead, 1, 1, None), asked)
    assert -2.5 < control.local(now() + ahead) - now() <= -2
    control._compare_clocks(Time(now(), now() + ahead))
    control._compare_clocks(Time(asked, now() + ahead))
    assert -0.5 < control.local(now() + ahead) - now() <= 0


def test_clients_with_different_ttls_each_get_their_own_bound(real, keep, share, host, name):
    cable = keep(Cable(real.kind, real.server))
    patient = share(cable, ttl=60).watch_prefix(name)
    goes(patient, "shared")
    goes(keen := share(cable).watch_prefix(name), "shared")
    throughout(TTL * 1.2, lambda: keen.status.state is State.LIVE and patient.status.shared)
    cable.swallow()
    becomes(keen, State.STALE, within=TTL + 0.1)
    assert patient.status.state is State.LIVE and len(host.started) == 1


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_other_credentials_get_another_relay_and_a_denial_stays_a_denial(kind, keep, share, host):
    if kind == "etcd":
        (registry := keep(Etcd())).secure(app=[("READ", "k/")], other=[("READ", "o/")])
        allowed, denied = share(registry.url_for("app")), share(registry.url_for("other"))
        secrets = [":pw@"]
    else:
        registry = keep(Consul.secured())
        secrets = [registry.token(f'key_prefix "{p}/" {{ policy = "read" }}') for p in "ok"]
        denied, allowed = (
            share(f"{registry.url}?token={secrets[0]}"),
            share(registry, token=secrets[1]),
        )
    registry.put("k/a", b"1")
    reaches(watcher := allowed.watch_prefix("k/"), {"k/a": b"1"})
    with pytest.raises(AccessDenied):
        denied.watch_prefix("k/").wait_ready(None)
    assert watcher.status.shared and denied.watch_prefix("k/").status.shared
    assert len(host.relays) == 2

    if kind == "etcd":
        registry.revoke("app", "k/")
        again = share(registry.url_for("app"))
    else:
        registry.http("DELETE", f"/v1/acl/token/{registry.last_token['AccessorID']}")
        again = share(registry, token=secrets[1])
    eventually(lambda: isinstance(watcher.status.last_error, AccessDenied))
    assert watcher.snapshot() == {"k/a": b"1"}
    with pytest.raises(AccessDenied):  # although the relay still has the keys
        again.watch_prefix("k/").wait_ready(None)

    shown = [host.log, *host.folder.iterdir(), relay.statuses(host.folder)]
    shown += [(each.cmdline(), each.environ()) for each in host.relays]
    assert not any(secret in str(shown) for secret in secrets)


def test_a_proof_that_is_asked_for_during_another_follows_it_at_once():
    proof = Proof(mock.Mock(), period=10, due_at=0)
    proof._mark = Mark(taken_at=100, revision=1)
    for asked_at, due_at in [(101, 0), (None, 110), (99, 110)]:
        proof.phase = Phase.CONFIRM
        if asked_at:
            proof.hurry(asked_at)
        proof.postpone(110)
        assert proof.due_at == due_at
