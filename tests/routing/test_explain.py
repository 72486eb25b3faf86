"""A balancer says what it does, and why."""

import logging
import os

import pytest
from prometheus_client import CollectorRegistry

from discovery import Balancer, NoInstances, TrafficCounts
from discovery.contrib.prometheus import DiscoveryCollector
from tests.support.waiting import eventually


def fail(balancer, instance, times):
    for number in range(times):
        balancer.attempt(instance, retry=number > 0).fail()


def test_explain_gives_each_instance_its_reason(discovery_registry):
    def add(id, host=None, zone="a", tags=("v2",), **fields):
        address = f"{host or id}:80"
        return discovery_registry.add(
            "api", address, id=id, meta={"zone": zone}, tags=tags, **fields
        )

    busy, ejected = add("busy", weight=3), add("ejected")
    add("far", zone="b"), add("leaving", draining=True), add("old", tags=()), add("twin", "busy")
    add("\x1b[2J", "odd")
    discovery_registry.put("/services/api/bad", "?")
    api = discovery_registry.client().watch_service("api")
    balancer = Balancer(api, tags=["v2"], zone="a", slow_start=600, where=lambda i: i.host != "odd")
    balancer.select()
    add("new", weight=5)
    fail(balancer, ejected, 3)
    fail(balancer, busy, 1)
    with balancer.attempt(busy):
        explanation = balancer.explain()
    assert {
        s.instance.id: (s.used, s.weight, s.in_flight, s.failures, s.reason[:25])
        for s in explanation
    } == {
        "busy": (True, 3, 1, 1, ""),
        "new": (True, 0.5, 0, 0, "it is starting slowly"),
        "ejected": (False, 0, 0, 3, "it is ejected for another"),
        "far": (False, 0, 0, 0, "it is not in the zone 'a'"),
        "leaving": (False, 0, 0, 0, "it is draining"),
        "old": (False, 0, 0, 0, "it lacks the tag 'v2'"),
        "twin": (False, 0, 1, 1, "another instance has its "),
        "\x1b[2J": (False, 0, 0, 0, "where= is false for it"),
    }
    summary, head, _, row, *_ = str(explanation).splitlines()
    assert summary == "service 'api': 2 of 8 instances are used. Unreadable records: 1"
    assert row.split() == ["busy:80", "(busy)", "yes", "3", "1", "1"] and "\x1b" not in str(
        explanation
    )
    assert row.index("yes") == head.index("USED")


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([], "none is registered and healthy$"),
        (["?", "?"], "none can be read. Unreadable records: 2"),
        ([{"draining": True}] * 2, "all 2 are draining$"),
        ([{}] * 2, "all 2 are filtered out, such as h:1: its meta 'env' is not 'prod'"),
        (
            [{}, {"draining": True}, "?"],
            "1 are draining and 1 are filtered out. Unreadable records: 1",
        ),
    ],
)
def test_no_instances_says_why(discovery_registry, records, reason):
    for port, record in enumerate(records, 1):
        if record == "?":
            discovery_registry.put(f"/services/api/{port}", record)
        else:
            discovery_registry.add("api", f"h:{port}", **record)
    balancer = Balancer(discovery_registry.client().watch_service("api"), meta={"env": "prod"})
    with pytest.raises(NoInstances, match=reason) as caught:
        balancer.select()
    assert balancer.explain().summary == str(caught.value)
    with discovery_registry.outage(), pytest.raises(NoInstances, match=r"snapshot is 1\d s old"):
        balancer.select()


def test_an_ejection_and_a_return_are_logged_once_and_counted(discovery_registry, caplog):
    caplog.set_level(logging.INFO)
    bad, _ = (discovery_registry.add("api", f"{host}:80") for host in "ab")
    client, metrics = discovery_registry.client(), CollectorRegistry()
    metrics.register(DiscoveryCollector(client))
    balancer = Balancer(api := client.watch_service("api"), eject_for=0.2)
    balancer.select()
    fail(balancer, bad, 5)
    api.balancer.attempt(api.select()).succeed()
    eventually(lambda: balancer.select() == bad)
    discovery_registry.add("api", "c:80")
    balancer.select()
    assert [text for text in caplog.messages if "eject" in text] == [
        "service 'api': a:80 keeps failing, and is ejected for 0.2 s",
        "service 'api': a:80 is back from its ejection",
    ]
    assert api.traffic == TrafficCounts(requests=6, failures=5, retries=4, ejections=1)
    labels, names = (
        {"pid": str(os.getpid()), "service": "api"},
        ["requests", "retries", "ejections"],
    )
    assert [metrics.get_sample_value(f"discovery_{n}_total", labels) for n in names] == [6, 4, 1]
