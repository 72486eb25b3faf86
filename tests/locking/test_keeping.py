"""A lock is kept while its holder and the quorum are well, and no longer than it is wanted."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.cable import Cable
from testbed.consul import Consul
from tests.support.waiting import TTL, eventually, throughout


@pytest.mark.parametrize("fault", ["dies", "leaves"])
def test_a_lock_outlasts_the_consul_server_that_it_was_taken_through(keep, connect, fault):
    cluster = keep(Consul(3))
    first, second = cluster.followers()
    client = connect(cluster.url_of(first, second, cluster.leader()))
    election = client.election("e", "me")
    with client.lock("n") as lock:
        token = eventually(lambda: election.token)
        if fault == "dies":
            first.kill()
        else:
            keep(ThreadPoolExecutor(1)).submit(cluster.http, "PUT", "/v1/agent/leave", None, first)

        def is_gone():
            assert lock.held and election.token == token
            return not cluster.query(f"/v1/catalog/node/{first.name}", second)

        eventually(is_gone, within=60)
        throughout(TTL, is_gone)


def test_a_close_releases_a_hundred_distant_locks_also_beside_one_that_was_lost(
    real, keep, connect, name
):
    cable = keep(Cable(real.kind, real.server))
    client = connect(cable, ttl=60)
    locks = [client.lock(f"{name}/{n}") for n in range(100)]
    assert all(lock.acquire(0) for lock in locks)
    real.expire_session(locks[0]._turns.get().holding[1].tenure.session)
    cable.slow(round_trip=0.01)
    client.close()
    with connect(real)._runtime.get().failover.use() as link:
        holders = [link.connection.view_lock(f"{name}/{n}", None).holder for n in range(100)]
    assert holders == [None] * 100
    assert connect(real).lock(f"{name}/99").acquire(0)  # so there is no lock delay either


@pytest.mark.parametrize("key_list_policy", [False, True])
def test_the_rights_that_consul_lock_needs_suffice_for_waiting(keep, connect, key_list_policy):
    consul = Consul.secured()
    consul.settings["acl"]["enable_key_list_policy"] = key_list_policy
    keep(consul)
    rules = 'key "n/.lock" {{ policy = "{}" }} session "consul1" {{ policy = "write" }}'
    app, reader = (connect(consul, token=consul.token(rules.format(r))) for r in ("write", "read"))
    observer = reader.election("n")
    with app.lock("n"):
        waiter = keep(ThreadPoolExecutor(1)).submit(app.lock("n").acquire, 30)
        eventually(lambda: observer.leader)
        throughout(1, lambda: not waiter.done())
    assert waiter.result(10) and observer.last_error is None


def test_with_acls_the_documented_rights_put_a_lock_on_a_node_without_an_agent(keep, connect):
    consul = keep(Consul.secured())
    rules = [f'{kind} "discovery-locks" {{ policy = "write" }}' for kind in ("node", "session")]
    token = consul.token(" ".join([*rules, 'key_prefix "n/" { policy = "write" }']))
    with connect(consul, token=token).lock("n"):
        assert [each["Node"] for each in consul.query("/v1/session/list")] == ["discovery-locks"]
