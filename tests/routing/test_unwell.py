"""A balancer compares each instance with its peers, and avoids one that is unwell."""

import itertools
import logging
import random

import pytest

from discovery import Balancer, Instance
from tests.support.simulation import NEVER, FixedService, Simulation, share

FIVE, TEN = "abcde", "abcdefghij"


def ailments(simulation):
    """For each, how an instance that has it serves."""
    turns = itertools.count()
    return {
        "slow": lambda: (simulation.quick(0.3), 200),
        "500": lambda: (0.001, 500),
        "503": lambda: (0.001, 503),
        "every other 503": lambda: (simulation.quick(), 503 if next(turns) % 2 else 200),
        "half 500": lambda: (simulation.quick(), simulation.random.choice([200, 500])),
        "hung": lambda: (NEVER, 200),
    }


def with_unwell(simulation, hosts, ailment):
    unwell = ailments(simulation)[ailment]
    return lambda host: unwell() if host in hosts else (simulation.quick(), 200)


AILMENTS = ["slow", "500", "503", "every other 503", "half 500"]


@pytest.mark.parametrize("strategy", ["round_robin", "least_requests"])
@pytest.mark.parametrize(("hosts", "unwell"), [("ab", "a"), (FIVE, "a"), (TEN, "abc")])
@pytest.mark.parametrize("ailment", AILMENTS)
def test_an_unwell_instance_gets_a_trickle_and_has_its_share_back_when_it_heals(
    clock, ailment, hosts, unwell, strategy
):
    simulation = Simulation(clock, hosts, pause=0.1, strategy=strategy)
    serve = with_unwell(simulation, unwell, ailment)
    simulation.run(8, serve)
    assert 0 < share(simulation.run(40, serve), unwell) < 0.02
    simulation.run(22, healthy := with_unwell(simulation, "", ailment))
    assert share(simulation.run(3, healthy), unwell) == pytest.approx(len(unwell) / len(hosts), 0.2)


@pytest.mark.parametrize("ailment", ["slow", "500"])
def test_so_it_is_for_a_quiet_caller_and_a_suspect_never_gets_more_than_its_turns(clock, ailment):
    simulation = Simulation(clock, FIVE, threads=1, pause=0.3)
    simulation.run(30, serve := with_unwell(simulation, "a", ailment))
    assert share(simulation.run(300, serve), "a") < 0.05
    simulation.pause = 10
    assert share(simulation.run(1000, serve), "a") <= 0.21


@pytest.mark.parametrize("seconds", [0.001, 0.1, 1])
@pytest.mark.parametrize("hosts", [FIVE, TEN])
def test_an_instance_that_never_answers_holds_at_most_three_of_eight_threads(
    clock, hosts, seconds, caplog
):
    caplog.set_level(logging.INFO)
    simulation = Simulation(clock, hosts, pause=0.1)

    def serve(host):
        return NEVER if host in hung else simulation.quick(seconds), 200

    hung = "a"
    simulation.run(60, serve)
    assert 2 <= simulation.stuck <= 3
    (standing,) = [each for each in simulation.balancer.explain() if not each.used]
    assert (standing.instance.host, standing.reason) == ("a", "it has stopped answering")
    hung = ""
    simulation.release()
    assert share(simulation.run(20, serve), "a") == pytest.approx(1 / len(hosts), 0.3)
    assert [text for text in caplog.messages if "answer" in text] == [
        "service 'api': a:80 has stopped answering, and is passed over",
        "service 'api': a:80 answers again",
    ]


def test_a_canary_that_hangs_holds_few_threads_although_it_is_alone_in_its_group(clock):
    hosts = {"a": {"tags": ["canary"]}, "b": {}, "c": {}}
    simulation = Simulation(clock, hosts, split={"canary": 5})
    simulation.run(10, with_unwell(simulation, "a", "hung"))
    assert simulation.stuck == 2


def test_two_long_calls_keep_an_instance_out_only_until_a_probe_is_answered(clock):
    simulation = Simulation(clock, FIVE, threads=3, pause=0.1)
    simulation.run(2, with_unwell(simulation, "a", "hung"))
    simulation.run(22, healthy := with_unwell(simulation, "", "hung"))
    assert simulation.stuck == 2
    assert share(simulation.run(3, healthy), "a") == pytest.approx(0.2, 0.2)


def test_streams_that_have_begun_do_not_count_as_waiting(clock):
    balancer = Balancer(FixedService(a={}, b={}))
    for _ in range(9):
        balancer.attempt(Instance("api", "a", 80)).answered()
        balancer.attempt(Instance("api", "a", 80), timed=False)
    assert {balancer.select().host for _ in "ab"} == {"a", "b"}
    assert [each.in_flight for each in balancer.explain()] == [18, 0]


@pytest.mark.parametrize("first", "abc")
def test_streams_do_not_hide_a_slow_instance(clock, first):
    """If the first answer is the slow one, it takes longer to learn what is usual."""
    balancer = Balancer(FixedService(a={}, b={}, c={}))
    while balancer.select().host != first:
        pass
    for number in range(180):
        with balancer.attempt(balancer.select(), timed=number % 2) as attempt:
            clock.now += number % 2 * (1.2 if attempt.instance.host == "a" else 0.02)
    assert [each.used for each in balancer.explain()] == [False, True, True]


def test_a_heavy_instance_that_hangs_leaves_some_threads(clock):
    simulation = Simulation(clock, {"a": {"weight": 3}, "b": {}}, threads=20, pause=0.1)
    simulation.run(5, with_unwell(simulation, "", "hung"))
    simulation.run(5, with_unwell(simulation, "a", "hung"))
    assert simulation.stuck <= 10


def test_calls_that_are_given_up_after_long_show_that_an_instance_is_slow(clock):
    balancer = Balancer(FixedService(a={}, b={}, c={}))
    for _ in range(60):
        attempt = balancer.attempt(balancer.select())
        clock.now += 0.1 if attempt.instance.host == "a" else 0.001
        attempt.cancel() if attempt.instance.host == "a" else attempt.succeed()
    assert [each.used for each in balancer.explain()] == [False, True, True]


SHARED = {
    "own 500s": lambda s, n: (s.quick(), 500 if s.random.random() < 0.3 else 200),
    "rare 500s": lambda s, n: (s.quick(), 500 if s.random.random() < 0.02 else 200),
    "only 500s": lambda s, n: (s.quick(), 500),
    "only 503s": lambda s, n: (s.quick(), 503),
    "slow pages": lambda s, n: (s.quick(0.3 if s.random.random() < 0.2 else 0.005), 200),
    "slow hour": lambda s, n: (s.quick(1), 200),
    "every fifth page fails": lambda s, n: (0.005, 200 if n % 5 else 500),
    "every other page is slow": lambda s, n: (0.005 if n % 2 else 0.1, 200),
}


@pytest.mark.parametrize(("hosts", "threads"), [("ab", 1), (FIVE, 1), (FIVE, 8), (TEN, 8)])
@pytest.mark.parametrize("trouble", SHARED)
def test_trouble_that_all_share_singles_out_nobody(clock, trouble, hosts, threads, caplog):
    simulation, numbers = Simulation(clock, hosts, threads), itertools.count()
    simulation.run(1, lambda host: (simulation.quick(), 200))
    calls = []
    while len(calls) < 2000:
        calls += simulation.run(1, lambda host: SHARED[trouble](simulation, next(numbers)))
    assert caplog.messages == []
    assert all(share(calls, host) == pytest.approx(1 / len(hosts), 0.15) for host in hosts)


@pytest.mark.parametrize("idle", [{}, {"z": {"tags": ["green"]}}])
def test_an_overload_of_all_instances_does_not_eject_one_after_the_other(clock, idle):
    simulation = Simulation(clock, {host: {} for host in FIVE} | idle, split={"green": 0})

    def serve(host):
        return simulation.quick(), 503 if simulation.random.random() < 0.3 else 200

    simulation.run(8, serve)
    before = simulation.service.counters.get().read()["ejections"]
    simulation.run(10, serve)
    assert simulation.service.counters.get().read()["ejections"] == before <= 2


def test_a_dead_instance_is_ejected_although_all_fail_now_and_then(clock):
    simulation = Simulation(clock, FIVE)

    def serve(host):
        return simulation.quick(), 503 if host in dead or simulation.random.random() < 0.1 else 200

    dead = ""
    simulation.run(8, serve)
    dead = "a"
    simulation.run(1, serve)
    assert "ejected" in next(iter(simulation.balancer.explain())).reason


def test_a_suspect_is_cleared_when_its_trouble_has_spread_to_all(clock):
    simulation = Simulation(clock, FIVE, pause=0.1)
    simulation.run(10, with_unwell(simulation, "a", "500"))
    simulation.run(20, everywhere := with_unwell(simulation, FIVE, "500"))
    assert share(simulation.run(2, everywhere), "a") == pytest.approx(0.2, 0.1)


def test_at_most_half_are_suspects_since_the_rest_must_bear_the_load(clock):
    simulation = Simulation(clock, TEN, pause=0.1)
    simulation.run(30, with_unwell(simulation, "abcdefg", "500"))
    assert sum(each.used for each in simulation.balancer.explain()) == 5
    simulation.service.list(**{host: {} for host in "abcdefgh"})
    assert sum(each.used for each in simulation.balancer.explain()) == 4


def test_weights_hold_under_concurrency(clock):
    simulation = Simulation(clock, {"a": {"weight": 99}, "b": {}}, threads=4, pause=0)
    calls = simulation.run(3, lambda host: (simulation.quick(), 200))
    assert share(calls, "b") == pytest.approx(0.01, 0.1)


@pytest.mark.parametrize("ailment", ["slow", "500", "hung"])
def test_a_key_stays_with_an_instance_that_is_only_suspect(clock, ailment):
    simulation, keys = Simulation(clock, FIVE), [str(n) for n in range(50)]
    before = [simulation.balancer.select(key) for key in keys]
    simulation.run(4, with_unwell(simulation, "a", ailment))
    assert not next(iter(simulation.balancer.explain())).used
    assert [simulation.balancer.select(key) for key in keys] == before
    assert [next(simulation.balancer.candidates(key)) for key in keys] == before
    assert [each.host for each in simulation.balancer.candidates()][-1] == "a"


def test_each_change_is_logged_once(clock, caplog):
    caplog.set_level(logging.INFO)
    simulation = Simulation(clock, FIVE, pause=0.1)
    simulation.run(30, with_unwell(simulation, "a", "slow"))
    assert next(iter(simulation.balancer.explain())).reason.startswith("it is much slower")
    simulation.run(20, with_unwell(simulation, "", "slow"))
    assert caplog.messages == [
        "service 'api': a:80 is much slower than its peers, and gets only a trickle of requests",
        "service 'api': a:80 does as well as its peers again",
    ]


def test_all_that_is_known_of_an_instance_goes_when_it_leaves(clock):
    simulation, rng = Simulation(clock, "ab", pause=0.1), random.Random(0)
    for generation in range(20):
        hosts = [f"{host}{generation}" for host in "abcdef"]
        simulation.service.list(**dict.fromkeys(hosts, {}))  # noqa: RUF024
        for unwell in rng.sample(AILMENTS, 2):
            simulation.run(1, with_unwell(simulation, hosts[:2], unwell))
    simulation.service.list(last={})
    simulation.run(5, with_unwell(simulation, "", "slow"))
    health = (traffic := simulation.balancer._traffic.get())._health
    tables = [traffic.in_flight, health.failures, health.suspects, health.backlog.waiting]
    tables += [health.ejections.histories, *(m.episodes for m in health.peers.measures.values())]
    assert {address for table in tables for address in table} <= {"last:80"}


def test_retries_are_a_fifth_of_the_calls_and_a_quiet_caller_always_has_some(clock, caplog):
    balancer = Balancer(service := FixedService(a={}))

    def call():
        balancer.attempt(instance := balancer.select()).cancel()
        retries = [balancer.attempt(instance, retry=True) for _ in "12" if balancer.may_retry()]
        return len([each.cancel() for each in retries])

    assert sum(call() for _ in range(1000)) == pytest.approx(210, abs=1)
    assert service.counters.get().read()["retries_refused"] == pytest.approx(1790, abs=1)
    assert len(caplog.messages) == 1
    for clock.now in range(1, 30):
        assert call() == 2
