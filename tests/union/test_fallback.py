"""A fallback's instances are used only when no other is usable."""

import contextlib

import pytest

from discovery import Balancer, Instance, NoInstances, StaleSnapshot, State
from discovery.contrib.requests import session
from discovery.testing import MemoryRegistry
from testbed.etcd import Etcd
from tests.support.upstreams import URL, Upstream, fail_all
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, repeating


@pytest.fixture
def api(a, b, connect):
    for registry, host in [(a, "near"), (b, "far")]:
        for port in (1, 2, 3):
            registry.add("api", f"{host}:{port}")
    (watcher := connect(a, fallback=b.url).watch_service("api")).wait_ready()
    return watcher


def hosts(balancer, key=None):
    return {balancer.select(key).host for _ in range(9)}


@pytest.mark.parametrize("key", [None, "k"])
def test_they_come_last_and_are_the_reserve(api, key):
    def order(instances):
        return "".join(each.host[0] for each in instances)

    assert hosts(api, key) == {"near"} == {each.host for each in api.snapshot().values()}
    assert order(api.balancer.candidates(key)) == "nnnfff"
    assert [order(each) for each in api.balancer.tiers(key)] == ["nnn", "fff"]
    reasons = [each.reason for each in api.balancer.explain() if not each.used]
    assert reasons == ["it is in the fallback"] * 3


@pytest.mark.parametrize("how", ["gone", "drained"])
def test_traffic_and_listeners_go_there_and_return(a, api, how, caplog):
    recorder, kept = Recorder(api), Balancer(api, keep_last=60)
    for port in (1, 2, 3):
        assert hosts(api) == {"near"}
        instance = a.add("api", f"near:{port}", draining=True)
        if how == "gone":
            a.remove(instance)
    assert hosts(api) == hosts(api, "k") == hosts(kept) == {"far"}
    assert len(recorder.changes[-1].snapshot) == (3 if how == "gone" else 6)
    assert "from the fallback" in api.balancer.explain().summary
    a.add("api", "near:1")
    assert hosts(api) == {"near"} and set(recorder.steps[-1][2]) == {"far:1", "far:2", "far:3"}
    assert sum("using the fallback" in each for each in caplog.messages) == 2  # for each balancer


def test_ejected_ones_leave_it_the_traffic_until_they_are_back(api):
    fail_all(balancer := Balancer(api, eject_for=0.3))
    assert hosts(balancer) == {"far"} and hosts(api) == {"near"}
    assert [each.host for each in balancer.candidates()] == ["far"] * 3 + ["near"] * 3
    eventually(lambda: hosts(balancer) == {"near"})


def test_its_own_instances_are_ejected_too_and_if_all_are_the_near_ones_are_used(a, api):
    fail_all(balancer := Balancer(api, eject_for=60))
    bad = balancer.select()
    for _ in range(3):
        balancer.attempt(bad).fail()
    assert bad.host == "far" and bad not in {balancer.select() for _ in range(9)}
    assert api.traffic.avoided["ejected"] == 4


def test_a_balancers_rules_hold_there_too(b, api):
    (balancer := Balancer(api)).update(tags=["v2"])
    with pytest.raises(NoInstances):
        balancer.select()
    assert b.add("api", "far:9", tags=["v2"]) == balancer.select()


def test_an_address_that_is_drained_here_is_not_used_through_the_fallback(a, b, connect):
    a.add("api", "h:1", draining=True)
    b.add("api", "h:1")
    with pytest.raises(NoInstances, match="draining"):
        connect(a, fallback=b.url).watch_service("api").select()


def test_a_dead_registry_moves_no_traffic_nor_does_the_expiry_at_its_return(a, api):
    with a.outage():
        assert hosts(api) == {"near"} and api.status.state is State.STALE
        for instance in list(api.snapshot().values()):
            a.remove(instance)
    assert hosts(api) == {"near"}


def test_a_dead_fallback_keeps_no_instance_that_has_left(a, b, api):
    with b.outage():
        for instance in list(api.snapshot().values()):
            a.remove(instance)
        assert hosts(api) == {"far"}


def test_with_the_main_registry_down_at_the_start_it_is_used(a, b, connect):
    b.add("api", "far:1")
    with a.outage():
        assert hosts(connect(a, fallback=b.url).watch_service("api")) == {"far"}


def test_we_do_not_register_there(a, b, connect):
    connect(a, fallback=b.url).register(Instance("api", "h", 1)).wait_ready()
    assert a.client().services() == ["api"] and b.client().services() == []


def test_no_request_fails_when_a_whole_datacenter_is_lost_and_returns(consul, keep, connect):
    here = keep(Etcd())

    def start(registry, count):
        stack = keep(contextlib.ExitStack())
        upstreams = [stack.enter_context(Upstream()) for _ in range(count)]
        client = stack.enter_context(connect(registry))
        for each in upstreams:
            client.register(Instance("api", "127.0.0.1", each.port)).wait_ready()
        return stack, {str(each.port) for each in upstreams}

    def served_by(ports):
        eventually(lambda: len(answers) > 20 and set(answers[-20:]) == ports)

    (near, near_ports), (_, far_ports) = start(here, 4), start(consul, 2)
    client = connect(here, fallback=consul.url)
    http = keep(session(client))
    with repeating(lambda n: http.get(URL, timeout=5).text, pause=0.01) as answers:
        served_by(near_ports)
        here.stop()
        near.close()
        served_by(far_ports)
        becomes(client.watch_service("api"), State.STALE, within=TTL)
        here.start()
        _, near_ports = start(here, 2)
        served_by(near_ports)
    reaches(client.watch_service("api"), {f"127.0.0.1:{port}" for port in near_ports})


def test_a_dead_registry_brings_back_nothing_that_a_healthy_one_has_removed(a, b, keep, connect):
    (far := keep(MemoryRegistry())).add("api", "far:1")
    old = b.add("api", "old:1")
    (api := connect(f"{a.url} {b.url}", fallback=far.url).watch_service("api")).wait_ready()
    with a.outage():
        b.remove(old)
        assert hosts(api) == {"far"}


def test_it_cannot_drain_an_address_that_the_main_registry_lists(b, api):
    b.add("api", "near:1", id="another machine", draining=True)
    assert len({api.select() for _ in range(9)}) == 3


def test_max_age_is_about_the_registry_whose_instances_are_used(a, b, api):
    with b.outage():
        assert api.select(max_age=TTL).host == "near"
    with a.outage():
        with pytest.raises(StaleSnapshot):
            api.select(max_age=TTL)
        fail_all(api.balancer)
        assert api.select(max_age=TTL).host == "far"


def test_a_connection_that_was_closed_while_idle_is_no_reason_to_go_there(a, b, keep, connect):
    near, far = keep(Upstream()), keep(Upstream())
    a.add("api", near.address)
    b.add("api", far.address)
    http = keep(session(connect(a, fallback=b.url)))
    for _ in range(2):
        assert http.get(URL).text == str(near.port)
        near.forget("hang up")
