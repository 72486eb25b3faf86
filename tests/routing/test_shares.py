"""Zones, splits, and changing the rules."""

import collections
import threading

import pytest

from discovery import Balancer, ConfigError, Instance
from discovery._routing.ring import group_for
from tests.support.simulation import FixedService, Simulation, share
from tests.support.waiting import repeating

KEYS = [f"user-{n}" for n in range(2000)]


def zones(**sizes):
    """Each host's name begins with its zone's."""
    return {f"{z}{n}": {"meta": {"zone": z}} for z, size in sizes.items() for n in range(size)}


def groups(**sizes):
    """Each host's name begins with its tag, and `s` has none."""
    return {f"{t}{n}": {"tags": [t] * (t != "s")} for t, size in sizes.items() for n in range(size)}


def percents(balancer, turns=1000):
    counts = collections.Counter(balancer.select().host[0] for _ in range(turns))
    return {letter: 100 * count / turns for letter, count in counts.items()}


def eject(balancer, *hosts):
    balancer.select()
    for host in hosts * 3:
        balancer.attempt(Instance("api", host, 80)).fail()


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [
        ({"a": 3, "b": 3, "c": 3}, 100),
        ({"a": 2, "b": 3, "c": 3}, 100),
        ({"a": 1, "b": 2}, 100),
        ({"a": 9, "b": 1}, 100),
        ({"a": 1, "b": 5}, 50),
        ({"a": 1, "b": 10, "c": 10}, 21.4),
        ({"b": 2}, 0),
    ],
)
def test_a_zone_keeps_as_much_traffic_as_its_instances_can_bear(sizes, kept):
    balancer = Balancer(FixedService(**zones(**sizes)), zone="a")
    assert percents(balancer).get("a", 0) == pytest.approx(kept, abs=0.3)
    far = [each for each in balancer.explain() if each.instance.host[0] != "a"]
    assert all(e.used == (kept < 100) and "not in the zone 'a'" in e.reason for e in far)


def test_the_last_survivor_of_ejections_is_spared_and_keys_stay_where_they_are():
    balancer = Balancer(FixedService(**zones(a=5, b=5)), zone="a")
    its_keys = [key for key in KEYS[:200] if balancer.select(key).host == "a0"]
    eject(balancer, "a1", "a2", "a3", "a4")
    assert percents(balancer) == {"a": 50, "b": 50}
    assert {balancer.select(key).host for key in its_keys} == {"a0"}


def test_a_zone_whose_instances_are_suspects_spills_over_and_gets_its_traffic_back(clock):
    simulation = Simulation(clock, zones(a=3, b=6), pause=0.1, zone="a")

    def serve(host):
        return simulation.quick(), 500 if host in failing else 200

    failing = ["a0", "a1"]
    simulation.run(8, serve)
    calls = simulation.run(10, serve)
    assert share(calls, failing) < 0.02 and share(calls, ["a2"]) == pytest.approx(3 / 7, 0.1)
    failing = []
    simulation.run(20, serve)
    assert share(simulation.run(2, serve), ["a0", "a1", "a2"]) == 1


@pytest.mark.parametrize("strategy", ["round_robin", "least_requests"])
@pytest.mark.parametrize(
    ("sizes", "split", "expected"),
    [
        ({"s": 1, "c": 9}, {"c": 5}, {"s": 95, "c": 5}),
        ({"s": 50, "c": 1}, {"c": 50}, {"s": 50, "c": 50}),
        ({"s": 2, "c": 1, "d": 1}, {"c": "0.5", "d": " 20% "}, {"s": 79.5, "c": 0.5, "d": 20}),
        ({"s": 2, "c": 1}, {"c": 0}, {"s": 100}),
        ({"s": 2, "c": 1}, {"c": 100}, {"c": 100}),
        ({"s": 2}, {"c": 100}, {"s": 100}),
        ({"c": 2}, {"c": 0}, {"c": 100}),
        ({"s": 1, "d": 1}, {"c": 30, "d": 10}, {"s": 90, "d": 10}),
        ({"c": 1, "d": 1}, {"c": 30, "d": 10}, {"c": 75, "d": 25}),
        ({"c": 1, "d": 1}, {"c": 1, "d": 49}, {"c": 2, "d": 98}),
        ({"s": 1, "d": 1}, {"c": 50, "d": 50}, {"d": 100}),
    ],
)
def test_a_split_goes_by_percent_and_an_empty_group_gives_its_share_away(
    sizes, split, expected, strategy
):
    balancer = Balancer(FixedService(**groups(**sizes)), split=split, strategy=strategy)
    assert percents(balancer) == expected
    keyed = collections.Counter(balancer.select(key).host[0] for key in KEYS[:1000])
    assert {letter: n / 10 for letter, n in keyed.items()} == pytest.approx(expected, abs=4)
    assert {each.instance.host[0] for each in balancer.explain() if each.used} == expected.keys()
    for key in (None, "k"):
        hosts = [each.host for each in balancer.candidates(key)]
        assert sorted(hosts) == sorted(groups(**sizes))


def test_a_retry_stays_in_its_group_for_as_long_as_it_can():
    balancer = Balancer(FixedService(**groups(s=3, c=2, d=1)), split={"c": 50, "d": 0})
    orders = {
        "".join(i.host[0] for i in balancer.candidates(key)) for key in [None, None, *"abcde"]
    }
    assert orders == {"sssccd", "ccsssd"}


def test_a_split_holds_in_each_zone_and_beside_a_suspect(clock):
    hosts = {
        "s0": {"meta": {"zone": "a"}},
        "s1": {"meta": {"zone": "a"}},
        "s2": {"meta": {"zone": "b"}},
        "c0": {"meta": {"zone": "b"}, "tags": ["c"]},
    }
    simulation = Simulation(clock, hosts, zone="a", split={"c": 10})
    calls = simulation.run(8, lambda host: (simulation.quick(), 500 if host == "s0" else 200))
    assert share(calls, ["c0"]) == pytest.approx(0.1, 0.05) and share(calls, ["s2"]) < 0.01


def test_a_canary_that_is_quicker_than_the_rest_gets_no_more_than_its_share(clock):
    simulation = Simulation(clock, groups(s=1, c=1), split={"c": 10})
    calls = simulation.run(60, lambda host: (simulation.quick(0.001 if host == "c0" else 0.1), 200))
    assert share(calls, ["c0"]) == pytest.approx(0.1, 0.05)


def test_a_zone_whose_instances_all_fail_is_left():
    balancer = Balancer(FixedService(**zones(a=3, b=3)), zone="a")
    eject(balancer, "a0", "a1", "a2")
    assert percents(balancer) == {"b": 100}


def test_a_key_stays_in_the_canary_as_the_share_rises_and_the_others_do_not_move():
    balancer = Balancer(FixedService(**groups(s=4, c=2)), split={"c": 0})
    before = {key: balancer.select(key).host for key in KEYS}
    for percent in (1, 5, 50, 100):
        balancer.update(split={"c": percent})
        after = {key: balancer.select(key).host for key in KEYS}
        assert all(after[k] == host or host[0] + after[k][0] == "sc" for k, host in before.items())
        in_canary = sum(host[0] == "c" for host in after.values())
        assert 100 * in_canary / len(KEYS) == pytest.approx(percent, abs=2.5)
        before = after


def test_the_lottery_of_a_split_is_pinned():
    """A release that changes it would move users in and out of a canary during its own rollout."""
    shares = {None: 4000, "blue": 3000, "green": 3000}
    assert [group_for(key, shares) for key in ["", "user-42", "é", b"\xff", "a", "b"]] == [
        "blue",
        "green",
        "green",
        "green",
        "blue",
        None,
    ]


def test_an_ejected_canary_gives_its_share_and_its_keys_away():
    balancer = Balancer(FixedService(**groups(s=2, c=1)), split={"c": 50})
    eject(balancer, "c0")
    assert percents(balancer) == {"s": 100}
    assert {balancer.select(key).host[0] for key in KEYS[:50]} == {"s"}


@pytest.mark.parametrize(
    "rules",
    [
        *({"split": {"c": bad}} for bad in (-1, 101, "five", None, True, float("nan"), 0.001, [5])),
        *({"split": bad} for bad in ({"c": 60, "d": 41}, {"": 5}, {5: 5}, "c=5", [("c", 5)], 0)),
        {"splits": {"c": 5}},
        {"keep_last": True},
        {"where": "v2"},
    ],
)
def test_a_bad_rule_is_refused_and_leaves_the_old_ones_in_place(rules):
    balancer = Balancer(FixedService(**groups(s=1, c=1)), split={"c": 5})
    with pytest.raises(ConfigError, match=next(iter(rules))):
        balancer.update(tags=["c"], **rules)
    assert percents(balancer) == {"s": 95, "c": 5}


def test_an_update_keeps_counts_and_ejections_even_of_those_that_it_filters_out():
    balancer = Balancer(FixedService(**groups(s=2, c=1)))
    eject(balancer, "s0")
    balancer.attempt(Instance("api", "s1", 80))
    balancer.update(tags=["c"])
    assert percents(balancer) == {"c": 100} and list(balancer.eligible) == ["c0:80"]
    balancer.update(tags=[], strategy="least_requests")
    assert [(e.used, e.in_flight, e.failures) for e in balancer.explain()] == [
        (True, 0, 0),
        (False, 0, 3),
        (True, 1, 0),
    ]


def test_rules_can_change_under_traffic(discovery_registry):
    for host, fields in groups(s=3, c=2).items():
        discovery_registry.add("api", f"{host}:80", **fields)
    balancer, seen = discovery_registry.client().watch_service("api").balancer, threading.Event()

    def call(number):
        candidates = list(balancer.candidates(str(number) if number % 2 else None))
        balancer.attempt(candidates[0]).succeed()
        seen.set()
        assert len(set(candidates)) == len(candidates) in (2, 5)

    with repeating(call, pause=0), repeating(call, pause=0):
        for percent in range(101):
            balancer.update(split={"c": percent}, tags=["c"] * (percent % 2))
            seen.clear()
            assert seen.wait(10)
    assert percents(balancer) == {"c": 100}
