"""A holder knows of a loss before anyone else can acquire."""

import signal
import subprocess
import sys

import pytest

from discovery import (
    ConfigError,
    Instance,
    Leadership,
    LockLost,
    RegistrationState,
    Unavailable,
)
from testbed.cable import Cable
from tests.support.commands import prints, running
from tests.support.locks import session_of, waiting
from tests.support.waiting import TTL, eventually, throughout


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


def test_a_long_ttl_does_not_keep_a_dead_holders_consul_session(consul, connect, name):
    with connect(consul, ttl=600).lock(name):
        (pair,) = consul.query(f"/v1/kv/{name}/.lock")
        (session,) = consul.query(f"/v1/session/info/{pair['Session']}")
    assert session["TTL"] == "60s"
