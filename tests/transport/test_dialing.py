"""Names, addresses and handshakes: each step of a dial has a deadline."""

import contextlib
import socket
import threading
import time
from unittest import mock

import pytest

from discovery import State, Unavailable
from discovery.backend import Endpoint
from discovery_backends.etcd.messages import etcdrpc
from discovery_backends.transport.names import Resolver
from testbed.cable import Cable, Listener
from tests.support.upstreams import reserve_port
from tests.support.waiting import becomes, eventually, reaches

NAME = "registry.test"


class Mute(Listener):
    def serve(self, client):
        while client.recv(4096):
            pass


@pytest.fixture
def dns(monkeypatch):
    """`dns(ports)` has `NAME` stand for these ports of loopback. `ports` is called each time."""
    resolve = socket.getaddrinfo

    def answer(ports):
        def getaddrinfo(host, *arguments, **options):
            if host != NAME:
                return resolve(host, *arguments, **options)
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", p)) for p in ports()]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return answer


def test_a_lookup_that_hangs_has_a_deadline_and_one_thread(real, connect, dns, gate, name):
    dns(lambda: gate.wait(30) and [real.server.port])
    client = connect(f"{real.kind}://{NAME}", ttl=1)
    watchers = [client.watch_prefix(f"{name}/{n}") for n in range(5)]
    with pytest.raises(Unavailable, match="not looked up in time"):
        client.put(name, b"1")
    eventually(lambda: all("looked up" in str(each.status.last_error) for each in watchers))
    assert [each.name for each in threading.enumerate()].count("discovery-lookup") == 1
    gate.set()
    for watcher in watchers:
        becomes(watcher, State.LIVE)


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_close_does_not_wait_for_a_lookup(connect, dns, gate, kind):
    dns(lambda: gate.wait(30) and [])
    client = connect(f"{kind}://{NAME}", ttl=60)
    _ = client.watch_prefix("k/").status
    eventually(lambda: "discovery-lookup" in [each.name for each in threading.enumerate()])
    client.close()
    eventually(lambda: not any("discovery-watch" in each.name for each in threading.enumerate()), 2)


def test_a_slow_lookup_is_not_waited_for_once_the_name_is_known(
    real, keep, connect, dns, gate, name
):
    cable, answers = keep(Cable(real.kind, real.server)), iter([True])
    dns(lambda: (next(answers, False) or gate.wait(30)) and [cable.port])
    client = connect(f"{real.kind}://{NAME}")
    client.put(name, b"1")
    cable.drop_connections()
    client.put(name, b"2")
    assert cable.accepted > 1


def test_a_child_does_not_wait_for_its_parents_lookup(dns, gate):
    dns(lambda: gate.wait(30) and [])
    resolver = Resolver(Endpoint(NAME, 1))
    parents = resolver.look_up()
    with mock.patch("discovery._threads.process.current_pid", return_value=-1):
        assert resolver.look_up() is not parents


def test_a_dial_that_was_given_up_does_not_fail_the_next_call(etcd, connect, dns):
    dns(lambda: time.sleep(0.02) or [etcd.server.port])
    backend = connect(f"etcd://{NAME}", ttl=1.5).backend
    with contextlib.closing(backend.connect(backend.endpoints[0])) as connection:
        with connection._channel.ask("Maintenance/Status", etcdrpc.StatusRequest()):
            pass
        time.sleep(0.55)
        connection.ping()


@pytest.mark.parametrize("first_is", ["closed", "mute"])
def test_a_dead_address_does_not_hide_a_names_others(real, keep, connect, dns, name, first_is):
    dead = keep(Mute()).port if first_is == "mute" else reserve_port(keep)
    dns(lambda: [dead, real.server.port])
    real.put(name, b"1")
    reaches(connect(f"{real.kind}://{NAME}", ttl=1.5).watch_prefix(name), {name: b"1"})


def test_a_name_that_moves_is_followed(real, keep, connect, dns, name):
    cables = [keep(Cable(real.kind, real.server)) for _ in range(2)]
    dns(lambda: [cables[0].port])
    watcher = connect(f"{real.kind}://{NAME}").watch_prefix(name)
    watcher.wait_ready()
    cables.pop(0).cut()
    real.put(name, b"1")
    reaches(watcher, {name: b"1"})


@pytest.mark.parametrize("scheme", ["etcd", "etcd+https", "consul+https"])
def test_a_handshake_that_is_never_answered_has_a_deadline(keep, connect, scheme):
    client, started = connect(f"{scheme}://{keep(Mute()).address}", ttl=1), time.monotonic()
    with pytest.raises(Unavailable, match="did not answer in time"):
        client.put("k", b"1")
    assert time.monotonic() - started < 5


def test_ipv6(real, keep, connect, name, monkeypatch):
    listener = socket.socket(socket.AF_INET6)
    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.bind((address := "::ffff:127.0.0.1", 0))  # also on a host that has no ::1
    listener.listen()
    with monkeypatch.context() as patch, contextlib.closing(listener):
        patch.setattr(socket, "create_server", lambda *_, **__: listener.dup())
        cable = keep(Cable(real.kind, real.server))
    client = connect(f"{real.kind}://[{address}]:{cable.port}")
    client.put(name, b"1")
    reaches(client.watch_prefix(name), {name: b"1"})
