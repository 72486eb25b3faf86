"""Calls go on to the last known instances when their providers have lost the registry."""

import time

import pytest

from discovery import Balancer, Instance, NoInstances
from testbed.cable import Cable
from tests.support.waiting import eventually, reaches


def hosts(balancer):
    return sorted(each.host for each in balancer.candidates())


def test_providers_that_lose_the_registry_are_still_called_for_a_while(real, keep, connect, name):
    cable = keep(Cable(real.kind, real.server))
    for host in "ab":
        connect(cable, ttl=2).register(Instance(name, host, 80)).wait_ready()
    watcher = connect(real).watch_service(name)
    balancer = Balancer(watcher, keep_last=2)
    assert hosts(balancer) == ["a", "b"]
    cable.cut()
    reaches(watcher, {})
    assert hosts(balancer) == ["a", "b"] and balancer.select().host in "ab"
    assert "2 of 2 instances are used, kept after they left" in balancer.explain().summary
    with pytest.raises(NoInstances):
        watcher.select()
    eventually(lambda: not balancer.eligible, within=3)


@pytest.fixture
def balancer(discovery_registry):
    balancer = discovery_registry.client().watch_service("api").balancer
    balancer.update(keep_last="1m")
    assert not balancer.eligible
    return balancer


@pytest.mark.parametrize("way", ["listed", "removed", "under another id", "before the last"])
def test_a_drained_instance_is_never_kept(discovery_registry, balancer, way):
    instance, other = (discovery_registry.add("api", f"{host}:80") for host in "ab")
    balancer.select()
    if way != "before the last":
        discovery_registry.remove(other)
    if way == "under another id":
        discovery_registry.remove(instance)
    id = "new" if way == "under another id" else instance.id
    drained = discovery_registry.add("api", "a:80", id=id, draining=True)
    if way != "listed":
        discovery_registry.remove(drained)
    discovery_registry.remove(other)
    assert hosts(balancer) == ["b"]


def test_any_listed_instance_ends_the_keeping(discovery_registry, balancer):
    discovery_registry.remove(discovery_registry.add("api", "a:80"))
    assert hosts(balancer) == ["a"]
    discovery_registry.add("api", "b:80")
    assert hosts(balancer) == ["b"]
    discovery_registry.add("api", "b:80", draining=True)
    assert not balancer.eligible


def test_one_that_left_long_before_the_last_is_not_kept_and_is_then_forgotten(discovery_registry):
    watcher = discovery_registry.client(ttl=0.5).watch_service("api")
    balancer, departures = Balancer(watcher, keep_last=1.5), watcher._supply._departures
    watcher.wait_ready()
    old, last = (discovery_registry.add("api", f"{host}:80") for host in "ab")
    discovery_registry.remove(old)
    time.sleep(0.6)
    discovery_registry.remove(last)
    assert hosts(balancer) == ["b"]
    eventually(lambda: not departures._left, within=5)


def test_without_it_nothing_is_remembered(discovery_registry):
    (watcher := discovery_registry.client().watch_service("api")).wait_ready()
    discovery_registry.remove(discovery_registry.add("api", "a:80"))
    assert not watcher.balancer.eligible and not watcher._supply._departures._left
