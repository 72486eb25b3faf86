"""A fallback gets a request's last attempt, and no earlier one while others are left to try."""

import pytest

from discovery import Balancer
from discovery.testing import MemoryRegistry
from tests.support.upstreams import FAILURE, Upstream, fail_all


@pytest.fixture
def elsewhere(keep):
    return keep(MemoryRegistry())


@pytest.fixture
def client(discovery_registry, elsewhere):
    return discovery_registry.client(fallback=elsewhere.url)


@pytest.fixture
def far(elsewhere, keep):
    def start(behaviour=200, **fields):
        server = keep(Upstream(behaviour))
        elsewhere.add("api", server.address, **fields)
        return server

    return start


@pytest.mark.parametrize("key", [None, "user"])
@pytest.mark.parametrize("attempts", [2, 3, 4])
def test_however_the_others_fail_it_gets_the_last_attempt(upstream, far, caller, attempts, key):
    """Each has answered before, so that hanging up looks like the end of an idle connection."""
    far_port, near = str(far().port), [upstream() for _ in range(4)]
    keys, tried = [None] * len(near), []
    call = caller(
        attempts=attempts, key=lambda _: keys.pop() if keys else key, on_attempt=tried.append
    )
    order = [int(call().text) for _ in near]
    for server in near:
        server.behaviour = 503 if order.index(server.port) < attempts - 2 and not key else "hang up"
    assert call().text == far_port
    assert len(tried) == len(near) + attempts


@pytest.mark.parametrize("fault", ["hang up", "hang"])
def test_an_only_instance_is_dialed_again_before_the_fallback_is_tried(
    upstream, far, caller, fault
):
    server, far_port, tried = upstream(), far().port, []
    (call := caller(on_attempt=tried.append))()
    server.behaviour = fault
    call(timeout=0.5)
    assert [each.instance.port for each in tried[1:]] == [server.port, server.port, far_port]


def test_so_a_connection_that_went_silent_sends_no_request_to_the_fallback(upstream, far, caller):
    server, _ = upstream(), far()
    (call := caller())()
    server.forget("hang")
    assert call(timeout=0.5).text == str(server.port)


def test_instances_without_the_port_do_not_bring_its_turn_forward(upstream, far, caller, client):
    for _ in range(4):
        upstream()
    wanted, other = upstream(), far()
    upstream("refuse", ports={"admin": wanted.port})
    far(ports={"admin": other.port})
    call = caller(port="admin", balancers={"api": Balancer(client.watch_service("api"))})
    assert {call().text for _ in range(6)} == {str(wanted.port)}


def test_nor_do_its_own_that_lack_the_port_lose_it_its_turn(upstream, far, caller, client):
    bad, good = upstream(503), far()
    for _ in range(3):
        upstream("refuse", ports={"admin": bad.port})
    far(ports={"admin": good.port})
    balancer = Balancer(client.watch_service("api"), eject_after=100)
    call = caller(port="admin", balancers={"api": balancer})
    assert {call().text for _ in range(2)} == {str(good.port)}


@pytest.fixture
def all_ejected(upstream, client):
    for _ in range(3):
        upstream("refuse")

    def eject():
        fail_all(balancer := Balancer(client.watch_service("api"), eject_for=60))
        return {"api": balancer}

    return eject


def test_while_it_is_in_use_its_instances_come_before_the_ejected(far, all_ejected, caller):
    ports, tried = {far("hang up").port for _ in range(3)}, []
    with pytest.raises(FAILURE):
        caller(balancers=all_ejected(), on_attempt=tried.append)()
    assert {each.instance.port for each in tried} == ports


def test_and_its_only_instance_is_dialed_again(far, all_ejected, caller):
    server, call = far(), caller(balancers=all_ejected())
    for _ in range(2):
        assert call().text == str(server.port)
        server.forget("hang up")
