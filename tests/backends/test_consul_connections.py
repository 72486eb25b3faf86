"""An agent allows a host 200 connections, and a query that is closed early keeps its own."""

import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from discovery import Instance, RegistrationState, State
from discovery._cli.local.http import request
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.meddlers import ConsulMeddler
from tests.support.waiting import TTL, eventually, reaches, throughout


def serves_other_programs(consul):
    return request(consul.server.port, "/v1/status/leader")[0] == 200


def is_blocked(watcher):
    follower = watcher._watch.get().loop.source._follower
    return follower and follower.stream and follower.stream._connection


def all_live(watchers):
    return {watcher.status.state for watcher in watchers} == {State.LIVE}


@pytest.mark.parametrize("names", ["web", "web-{}"])
def test_short_lived_watches_do_not_use_them_up(keep, connect, names, caplog):
    consul = keep(Consul())
    client = connect(consul, ttl=10)
    for n in range(300):
        with client.watch_service(names.format(n)) as watcher:
            watcher.wait_ready(10)
            while not is_blocked(watcher):
                time.sleep(0.001)
            time.sleep(0.003)  # for the query to be sent
    assert serves_other_programs(consul)
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_new_workers_are_live_while_the_old_ones_queries_still_count(keep, connect, monkeypatch):
    def workers():
        clients = [connect(consul, ttl=10) for _ in range(6)]
        return clients, [client.watch_prefix(f"k{n}/") for client in clients for n in range(20)]

    consul = keep(Consul())
    with monkeypatch.context() as patch:
        patch.setattr("discovery_backends.consul.stream.MIN_WAIT", 25)  # as if they were old
        clients, watchers = workers()
        eventually(lambda: all_live(watchers) and all(map(is_blocked, watchers)))
    for client in clients:
        client.close()
    _, watchers = workers()
    eventually(lambda: all_live(watchers), within=7)
    eventually(lambda: serves_other_programs(consul), within=7)
    consul.transact({f"k{n}/a": b"1" for n in range(20)})
    eventually(lambda: all(watcher.snapshot() for watcher in watchers), within=7)


def test_at_the_limit_watches_poll_and_the_limit_is_named_once(keep, connect, caplog):
    consul = keep(Consul(limits={"http_max_conns_per_client": 8}))
    cable = keep(Cable("consul", consul.server))
    client = connect(cable)
    registration = client.register(Instance("web", "a", 80))
    registration.wait_ready()
    watchers = [client.watch_prefix(f"k{n}/") for n in range(12)]
    eventually(lambda: all_live(watchers) and "http_max_conns" in caplog.text)
    accepted, started = cable.accepted, time.monotonic()
    throughout(TTL * 1.5, lambda: registration.status.state is RegistrationState.VISIBLE)
    assert (cable.accepted - accepted) / (time.monotonic() - started) < 10
    client.put("k11/a", b"1")
    reaches(watchers[11], {"k11/a": b"1"}, within=TTL)
    assert "share=" in caplog.text and caplog.text.count("so watches poll") == 1


def test_of_many_threads_that_want_a_lock_one_waits_at_the_agent(keep, connect):
    consul = keep(Consul())
    cable, inside = keep(Cable("consul", consul.server)), []
    client = connect(cable, ttl=10)

    def take_a_turn(number):
        with client.lock("job"):
            inside.append(number)

    with ThreadPoolExecutor(250) as pool, connect(consul, ttl=10).lock("job"):
        turns = pool.map(take_a_turn, range(250))
        eventually(lambda: cable.accepted)
        throughout(1, lambda: cable.accepted < 5 and not inside)
        assert serves_other_programs(consul)
    assert len(list(turns)) == len(set(inside)) == 250


def test_an_audit_does_not_make_a_watch_young_again(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    client = connect(proxy, audit_interval=1)
    client.watch_prefix(name).wait_ready()
    client.watch_prefix(f"{name}-newer").wait_ready()
    eventually(lambda: sum("recurse" in r and "index" not in r for r in proxy.requests) > 6)
    assert sum(f"{name}?" in each and "wait=0.100s" in each for each in proxy.requests) <= 1


def test_a_release_whose_reply_is_lost_is_not_sent_as_if_turned_away(consul, keep, connect, name):
    def lose_reply(url, *reply):
        if "/txn" in url:
            proxy.meddle = lambda *_: None
            raise ConnectionResetError

    proxy = keep(ConsulMeddler(consul.server))
    proxy.requests_per_connection = 1  # so that the release is on a new connection
    client = connect(proxy, ttl=10)
    with client.lock(name):
        with client._runtime.get().locks.failover.use() as link:
            keep(contextlib.closing(link.connection._api.hold()))  # as an election does
        proxy.meddle = lose_reply
    assert request(consul.server.port, f"/v1/kv/{name}/.lock")[0] == 404
