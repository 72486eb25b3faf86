"""Balancers: round robin, filters, zones, least requests, slow start and ejection."""

import collections
import contextlib
import threading
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from discovery import Balancer, Closed, ConfigError, Instance, NoInstances, Snapshot, State
from discovery._model.snapshot import edit
from discovery._routing import outage
from discovery._routing.ejections import Ejections
from discovery._routing.eligible import find_eligible
from discovery._routing.rotation import rotation
from discovery._routing.rules import Rules
from discovery._routing.supply import Counters
from discovery._routing.traffic import Traffic
from testbed.cable import Cable
from tests.support.waiting import becomes, eventually, reaches


@pytest.fixture
def service(discovery_registry):
    """Each keyword is a host, with the fields of its instance."""

    def fill(**hosts):
        for host, fields in hosts.items():
            discovery_registry.add("api", f"{host}:80", **fields)
        return discovery_registry.client().watch_service("api")

    return fill


def shares(balancer, turns):
    return collections.Counter(balancer.select().host for _ in range(turns))


def fail(balancer, host, times=3):
    for _ in range(times):
        with contextlib.suppress(OSError), balancer.attempt(Instance("api", host, 80)):
            raise OSError


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(0, 10**6))
@example([65535, 2, 3], 7)
def test_any_full_period_gives_each_its_exact_weight(weights, start):
    turns = collections.Counter(rotation(weights, iter(range(start, start + sum(weights)))))
    assert [turns[index] for index in range(len(weights))] == weights


def test_heavy_weights_are_interleaved():
    assert "0000" not in "".join(map(str, rotation([65535, 65534], iter(range(2000)))))


def test_select_goes_by_weight_and_skips_draining(service):
    watcher = service(a={"weight": 3}, b={}, c={"draining": True, "weight": 9})
    assert shares(watcher, 40) == {"a": 30, "b": 10}


def test_an_address_that_is_listed_twice_gets_one_share(service, discovery_registry):
    watcher = service(a={}, b={})
    discovery_registry.add("api", "a:80", id="again")
    discovery_registry.add("api", "b:80", id="its predecessor", draining=True)
    assert shares(watcher, 10) == {"a": 5, "b": 5}


@pytest.mark.parametrize(
    ("rules", "hosts"),
    [
        ({"tags": ["v2"]}, "ab"),
        ({"tags": ["v2", "canary"]}, "b"),
        ({"meta": {"gpu": "yes"}}, "bc"),
        ({"where": lambda instance: instance.host != "b"}, "ac"),
        ({"tags": ["v2"], "meta": {"gpu": "yes"}}, "b"),
    ],
)
def test_filters(service, rules, hosts):
    gpu = {"gpu": "yes"}
    watcher = service(
        a={"tags": ["v2"]}, b={"tags": ["v2", "canary"], "meta": gpu}, c={"meta": gpu}
    )
    balancer = Balancer(watcher, **rules)
    assert set(shares(balancer, 6)) == {i.host for i in balancer.candidates("key")} == set(hosts)


def test_no_match_says_why(service):
    with pytest.raises(NoInstances, match="1 are draining and 1 are filtered out"):
        Balancer(service(a={}, b={"draining": True}), tags=["v9"]).select()


def test_the_preferred_zone_is_left_only_when_nothing_there_works(service, discovery_registry):
    here, there = {"meta": {"zone": "here"}}, {"meta": {"zone": "there"}}
    watcher = service(a=here, b=here, far=there)
    balancer = Balancer(watcher, zone="here")
    assert shares(balancer, 4) == {"a": 2, "b": 2}
    assert {balancer.select(str(key)).host for key in range(50)} == {"a", "b"}
    fail(balancer, "a")
    assert [instance.host for instance in balancer.candidates()] == ["b", "far", "a"]
    discovery_registry.remove(watcher.snapshot()["b:80"])
    assert shares(balancer, 2) == {"far": 2}


def test_least_requests_avoids_the_busy_in_proportion_to_weight(service, keep):
    balancer = Balancer(service(a={"weight": 2}, b={}, c={}), strategy="least_requests")
    assert shares(balancer, 8) == {"a": 4, "b": 2, "c": 2}
    for _ in range(5):
        keep(balancer.attempt(Instance("api", "c", 80)))
    held = []
    for _ in range(9):
        held.append(balancer.select())
        keep(balancer.attempt(held[-1]))
    assert collections.Counter(instance.host for instance in held) == {"a": 6, "b": 3}


def test_a_newcomer_ramps_up_but_those_found_at_the_start_do_not(clock):
    traffic = Traffic("api", Rules(slow_start=90), Counters())
    old, new = Instance("api", "old", 80), Instance("api", "new", 80)
    traffic.plan(Snapshot({"old": old}, 1))
    both = Snapshot({"old": old, "new": new}, 2)
    for clock.now, tenths in [(0, 1), (9, 1), (45, 5), (89, 9), (90, 10), (1000, 10)]:
        plan = traffic.plan(both)
        picks = collections.Counter(plan.pick() for _ in range(10 + tenths))
        assert picks == {old: 10, new: tenths}


def test_ejection_grows_and_is_forgiven_only_after_a_while():
    ejections, rules, time = Ejections(), Rules(eject_after=3, eject_for=5), 0

    def failed(now):
        return ejections.failed("a", rules, now) and ejections.eject("a", rules, now)

    for _ in range(3):
        assert [failed(0), failed(0)] == [0, 0]
        ejections.succeeded("a", 0)
    assert [failed(0) for _ in range(4)] == [0, 0, 5, 0]
    for last, expected in [(5, 10), (10, 20), (20, 20)]:
        time += last
        assert ejections.ejected(time - 0.1) and not ejections.ejected(time)
        assert failed(time) == expected
    ejections.succeeded("a", time + 21)
    assert [failed(time + 22) for _ in range(3)] == [0, 0, 20]
    ejections.succeeded("a", time + 1000)
    assert [failed(time + 1000) for _ in range(3)] == [0, 0, 5]


def test_failing_instances_are_ejected_but_never_all_and_they_return(service):
    balancer = Balancer(service(a={}, b={}), eject_for=0.5)
    key = next(key for key in map(str, range(100)) if balancer.select(key).host == "a")
    fail(balancer, "a")
    assert shares(balancer, 4) == {"b": 4} and balancer.select(key).host == "b"
    eventually(lambda: balancer.select(key).host == "a")
    fail(balancer, "a")
    fail(balancer, "b")
    assert shares(balancer, 4) == {"a": 2, "b": 2}


def test_an_interrupted_request_is_not_the_instances_fault(service):
    balancer = Balancer(service(a={}, b={}), eject_after=1)
    with pytest.raises(KeyboardInterrupt), balancer.attempt(balancer.select()):
        raise KeyboardInterrupt
    assert len(shares(balancer, 2)) == 2


def test_candidates_bridge_a_mass_expiry_after_an_outage_but_not_an_ordinary_one(
    discovery_registry,
):
    instance = discovery_registry.add("api", "a:80")
    watcher = discovery_registry.client(ttl=1).watch_service("api")
    watcher.wait_ready()
    discovery_registry.remove(instance)
    with pytest.raises(NoInstances):
        watcher.balancer.candidates()
    discovery_registry.add("api", "a:80")
    with discovery_registry.outage():
        discovery_registry.remove(instance)
    assert list(watcher.balancer.candidates()) == [instance] == [watcher.select()]
    with pytest.raises(NoInstances):
        eventually(lambda: not list(watcher.balancer.candidates()), within=2)


def test_every_way_to_select_bridges_an_outage_and_the_snapshot_stays_true(single, keep, connect):
    for id in "ab":
        single.add_instance("api", id, port=ord(id))
    cable = keep(Cable(single.kind, single.server))
    watcher = connect(cable, ttl=2).watch_service("api")
    before = {each.address: each for each in watcher.snapshot().values()}
    watcher.select()
    cable.cut()
    becomes(watcher, State.STALE)
    for id in "ab":
        single.remove_instance("api", id)
    cable.mend()
    reaches(watcher, {})
    assert {watcher.select() for _ in "ab"} == set(before.values())
    assert watcher.select(key="k") in before.values() and watcher.balancer.eligible == before
    assert "2 of 2 instances are used, from before an outage" in watcher.balancer.explain().summary
    with pytest.raises(NoInstances):
        watcher.select(max_age=2)
    eventually(lambda: not watcher.balancer.eligible, within=2.5)
    with pytest.raises(NoInstances):
        watcher.select()


def test_records_that_cannot_be_selected_do_not_keep_an_outage_from_being_bridged(
    discovery_registry,
):
    gone, drained = (discovery_registry.add("api", f"{host}:80", tags=["v2"]) for host in "ab")
    discovery_registry.add("api", "static:80")
    balancer = Balancer(discovery_registry.client().watch_service("api"), tags=["v2"])
    balancer.select()
    with discovery_registry.outage():
        discovery_registry.remove(gone)
        discovery_registry.add("api", drained.address, tags=["v2"], draining=True)
    assert list(balancer.candidates()) == [gone] == [balancer.select()]
    back = discovery_registry.add("api", "c:80", tags=["v2"])
    assert list(balancer.candidates()) == [back]


@pytest.mark.parametrize("expired", [False, True])
def test_an_instance_that_leaves_on_purpose_after_an_outage_is_not_brought_back(
    discovery_registry, expired
):
    instance = discovery_registry.add("api", "a:80")
    watcher = discovery_registry.client().watch_service("api")
    watcher.select()
    with discovery_registry.outage():
        if expired:
            discovery_registry.remove(instance)
    discovery_registry.add("api", "a:80", draining=not expired)
    discovery_registry.remove(instance)
    with pytest.raises(NoInstances):
        watcher.select()


def test_select_waits_for_an_instance_only_if_its_watch_began_in_an_outage(memory, connect):
    with pytest.raises(NoInstances):  # a wait would run into the test's timeout
        connect(memory, ttl=3600, ready_timeout=900).watch_service("api").select()
    memory.stop()
    watcher = connect(memory, ttl=60, ready_timeout=30).watch_service("api")
    eventually(lambda: watcher.status.last_error)
    memory.start()
    assert not watcher.snapshot()
    returning = threading.Timer(0.2, memory.add_instance, ["api", "a"])
    returning.start()
    assert watcher.select().id == "a"
    returning.join()


def test_eligible_is_current_without_any_selection(real, connect, name):
    real.add_instance(name, f"{name}-a", port=1)
    balancer = (watcher := connect(real).watch_service(name)).balancer
    assert list(first := balancer.eligible) == ["127.0.0.1:1"] and balancer.eligible is first
    real.add_instance(name, f"{name}-b", port=2)
    real.remove_instance(name, f"{name}-a")
    reaches(watcher, {f"{name}-b"})
    assert list(balancer.eligible) == ["127.0.0.1:2"]


def test_instances_that_differ_only_in_a_named_port_are_counted_apart(discovery_registry):
    first, second, _ = (
        discovery_registry.add("api", "a:80", id=id, ports={"grpc": port})
        for id, port in [("1", 1), ("2", 2), ("the second again", 2)]
    )
    balancer = Balancer(discovery_registry.client().watch_service("api"), eject_after=1)
    assert collections.Counter(balancer.select() for _ in range(4)) == {first: 2, second: 2}
    assert {balancer.select(key=str(n)) for n in range(50)} == {first, second}
    balancer.attempt(second).fail()
    assert list(balancer.candidates()) == list(balancer.candidates()) == [first, second]
    assert [each.failures for each in balancer.explain()][:2] == [0, 1]


def test_a_dropped_stream_is_no_outage_and_max_age_limits_the_bridge(discovery_registry):
    instance = discovery_registry.add("api", "a:80")
    watcher = discovery_registry.client(ready_timeout=0).watch_service("api")
    watcher.wait_ready()
    discovery_registry.compact()
    discovery_registry.remove(instance)
    with pytest.raises(NoInstances):
        watcher.balancer.candidates()
    discovery_registry.add("api", "a:80")
    with discovery_registry.outage():
        discovery_registry.remove(instance)
    assert list(watcher.balancer.candidates(max_age=60)) == [instance]
    with pytest.raises(NoInstances):
        watcher.balancer.candidates(max_age=5)


def test_the_bridge_counts_from_the_recovery_however_long_ago_the_last_failure_was(
    discovery_registry, monkeypatch
):
    instance = discovery_registry.add("api", "a:80")
    watcher = discovery_registry.client().watch_service("api")
    watcher.wait_ready()
    with discovery_registry.outage():
        discovery_registry.remove(instance)
        monkeypatch.setattr(watcher._supply, "failed", lambda error, snapshot: None)
        monkeypatch.setattr(outage, "now", lambda now=outage.now: now() + 60)
    assert list(watcher.balancer.candidates()) == [instance]


def test_candidates_offer_each_host_before_any_twice_and_the_ejected_last(discovery_registry):
    instances = [
        discovery_registry.add("api", each) for each in ("a:1", "a:2", "a:3", "b:1", "b:2", "c:1")
    ]
    balancer = Balancer(discovery_registry.client().watch_service("api"), eject_after=1)
    balancer.select()
    balancer.attempt(instances[-1]).fail()
    for key in (None, None, None, "k", "l"):
        hosts = "".join(each.host for each in balancer.candidates(key))
        assert [sorted(hosts[:2]), sorted(hosts[2:4]), hosts[4:]] == [["a", "b"], ["a", "b"], "ac"]


def test_bad_arguments_are_refused(service, discovery_registry):
    watcher = service(a={})
    for make, cause in [
        (lambda: Balancer(discovery_registry.client().watch_prefix("k")), "watch_service"),
        (lambda: Balancer(watcher, strategy="random"), "least_requests"),
        (lambda: Balancer(watcher, tags="v2"), "list of strings"),
        (lambda: watcher.select(key=42), "str or bytes"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            make()


def test_a_new_watch_of_an_empty_service_waits_only_for_its_own_clients_instance(memory, connect):
    client = connect(memory, ttl=3600, ready_timeout=900)
    with pytest.raises(NoInstances):  # a wait would run into the test's timeout
        client.watch_service("api").balancer.candidates()
    client.register(Instance("api", "a", 80))
    assert [each.host for each in client.watch_service("api").balancer.candidates()] == ["a"]


def test_a_first_sync_that_was_long_in_coming_counts_as_an_outage(memory, connect):
    watcher = connect(memory, ttl=6).watch_service("api")
    with memory.store.changed:  # frozen, for less than a request's deadline
        assert watcher.status.age
        time.sleep(1.8)
    assert not watcher.snapshot()
    returning = threading.Timer(0.9, memory.add_instance, ["api", "a"])
    returning.start()
    assert [instance.id for instance in watcher.balancer.candidates()] == ["a"]
    returning.join()


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from("abcdef"),
            st.none() | st.tuples(st.integers(1, 8), st.integers(1, 3), st.booleans()),
            max_size=3,
        )
    )
)
def test_who_is_eligible_does_not_depend_on_the_way_there(steps):
    rules = Rules(where=lambda instance: instance.weight < 3)
    eligible = find_eligible(rules, Snapshot({}, 0))
    for step in steps:
        edits = {
            id: fields
            and Instance("api", "h", fields[0], id=id, weight=fields[1], draining=fields[2])
            for id, fields in step.items()
        }
        if change := edit(eligible.snapshot, edits, 1):
            eligible = find_eligible(rules, change.snapshot, eligible)
            assert eligible == find_eligible(rules, change.snapshot)


def test_a_change_costs_no_look_at_the_other_instances(service, discovery_registry):
    asked = []
    watcher = service(**{f"h{n}": {} for n in range(50)})
    balancer = Balancer(watcher, where=lambda instance: not asked.append(instance.host))
    balancer.select()
    asked.clear()
    discovery_registry.add("api", "new:80")
    assert shares(balancer, 51)["new"] == 1 and asked == ["new"]


def test_a_closed_watcher_selects_nothing_although_its_plan_is_at_hand(service):
    watcher = service(a={})
    watcher.select()
    watcher.close()
    with pytest.raises(Closed):
        watcher.select()


def test_an_update_does_not_change_whose_turn_it_is(service, discovery_registry):
    watcher, chosen = service(a={}, b={}, c={}), []
    for turn in range(9):
        chosen.append(watcher.select().host)
        discovery_registry.add("api", f"{chosen[-1]}:80", meta={"load": str(turn)})
    assert sorted(chosen[:3]) == ["a", "b", "c"] and chosen == chosen[:3] * 3
