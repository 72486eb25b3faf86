"""A wildcard host means this host, and an instance may have named ports."""

import ipaddress
import pickle
import socket

import pytest

from discovery import ConfigError, Instance
from discovery._config import choose_address
from discovery._registration import host as this_host
from tests.support.waiting import reaches

LO = {"lo": ["127.0.0.1", "::1"]}
ONE = {**LO, "eth0": ["10.0.0.5", "fe80::1"]}
MANY = {**LO, "docker0": ["172.17.0.1"], "eth0": ["198.51.100.7"], "eth1": ["10.0.0.5", "10.0.0.6"]}
DUAL = {**LO, "eth0": ["10.0.0.5", "fe80::1", "fd00::5"]}
OUT = {"0.0.0.0/0": "198.51.100.7", "10.0.0.0/8": "10.0.0.6"}


def choose(interfaces, routes, registry="127.0.0.1", advertise=None, wildcard="0.0.0.0"):
    def route(destination):
        table = {"127.0.0.0/8": "127.0.0.1", **routes}
        fitting = [each for each in table if destination in ipaddress.ip_network(each)]
        return ipaddress.ip_address(table[fitting[-1]]) if fitting else None

    parsed = {name: list(map(ipaddress.ip_address, each)) for name, each in interfaces.items()}
    return choose_address(wildcard, advertise, [registry], parsed, route)


@pytest.mark.parametrize(
    ("interfaces", "routes", "options", "expected"),
    [
        (ONE, {}, {}, "10.0.0.5"),
        (MANY, OUT, {}, "198.51.100.7"),
        (MANY, OUT, {"registry": "etcd.example"}, "198.51.100.7"),
        (MANY, OUT, {"registry": "10.1.2.3"}, "10.0.0.6"),
        (
            {**ONE, "dummy": ["169.254.1.1"]},
            {"169.254.0.0/16": "169.254.1.1"},
            {"registry": "169.254.1.1"},
            "10.0.0.5",
        ),
        *(
            (
                {**MANY, bridge: [own]},
                {**OUT, "172.16.0.0/12": own},
                {"registry": at},
                "198.51.100.7",
            )
            for bridge, own, at in [
                ("docker0", "172.17.0.1", "172.17.0.1"),
                ("docker0", "172.17.0.1", "172.17.0.2"),
                ("br-3f2a9c0d11e4", "172.18.0.1", "172.18.0.5"),
                ("virbr0", "172.20.0.1", "172.20.0.1"),
                ("podman1", "172.21.0.1", "172.21.0.7"),
            ]
        ),
        ({**ONE, "docker0": ["172.17.0.1"]}, {}, {}, "10.0.0.5"),
        ({**LO, "br0": ["10.0.0.5"]}, {}, {}, "10.0.0.5"),
        (MANY, OUT, {"advertise": "docker0"}, "172.17.0.1"),
        (MANY, OUT, {"advertise": "eth1"}, "10.0.0.5"),
        (MANY, OUT, {"advertise": "172.16.0.0/12"}, "172.17.0.1"),
        (MANY, OUT, {"advertise": "10.0.0.1/8", "registry": "10.1.2.3"}, "10.0.0.6"),
        (MANY, OUT, {"advertise": "203.0.113.9"}, "203.0.113.9"),
        (MANY, OUT, {"advertise": "[2001:DB8::1]"}, "2001:db8::1"),
        (MANY, OUT, {"advertise": "web-1.example.com"}, "web-1.example.com"),
        (LO, {}, {"advertise": "lo"}, "127.0.0.1"),
        (DUAL, {"0.0.0.0/0": "10.0.0.5", "::/0": "fd00::5"}, {}, "10.0.0.5"),
        (DUAL, {"0.0.0.0/0": "10.0.0.5", "::/0": "fd00::5"}, {"wildcard": "::"}, "fd00::5"),
        (DUAL, {}, {"wildcard": "::"}, "fd00::5"),
        (ONE, {"::/0": "fe80::1"}, {"wildcard": "::"}, "10.0.0.5"),
    ],
)
def test_the_choice_of_an_address(interfaces, routes, options, expected):
    assert choose(interfaces, routes, **options) == expected


@pytest.mark.parametrize(
    ("interfaces", "advertise", "cause"),
    [
        (LO, None, "this host has no IPv4 address"),
        ({**LO, "eth0": ["fd00::5"]}, None, "no IPv4 address"),
        (MANY, None, "several addresses .198.51.100.7, 10.0.0.5"),
        ({**LO, "docker0": ["172.17.0.1"]}, None, "no IPv4 address"),
        (MANY, "10.0.0.0/8", "several addresses .10.0.0.5, 10.0.0.6"),
        (MANY, "192.168.0.0/16", "advertise=192.168.0.0/16 has no IPv4 address"),
        (MANY, "eht0", "interfaces: docker0, eth0, eth1, lo"),
        (MANY, "eth0.100", "interfaces"),
        (MANY, "10.0.0.300", "no address"),
        (MANY, "0.0.0.0", "no address that others can dial"),
        (MANY, "10.0.0.0/33", "no network"),
    ],
)
def test_what_leaves_no_one_address_is_an_error(interfaces, advertise, cause):
    with pytest.raises(ConfigError, match=cause):
        choose(interfaces, {}, advertise=advertise)


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::", "[::0]"])
def test_the_default_id_comes_from_the_resolved_address(real, connect, name, wildcard):
    client = connect(real, advertise="127.0.0.0/8")
    registration = client.register(Instance(name, wildcard, 80))
    client.register(Instance(name, wildcard, 81, id="mine"))
    expected = [Instance(name, "127.0.0.1", 80), Instance(name, "127.0.0.1", 81, id="mine")]
    reaches(client.watch_service(name), {each.id: each for each in expected})
    assert registration.instance == expected[0]
    registration.close()
    assert registration.instance is None


def test_a_registry_on_loopback_does_not_make_it_loopback(real, connect, name, monkeypatch):
    interfaces = {**this_host._interfaces(), "spare": [ipaddress.ip_address("198.51.100.7")]}
    monkeypatch.setattr(
        this_host, "_interfaces", lambda: interfaces
    )  # for a host with only loopback
    for method in ("send", "sendto", "sendmsg"):
        monkeypatch.setattr(socket.socket, method, None)
    chosen = this_host.as_advertised(connect(real).backend, Instance(name, "0.0.0.0", 80))
    address = ipaddress.ip_address(chosen.host)
    assert not address.is_loopback and any(address in each for each in interfaces.values())


def test_a_registrar_deregisters_by_the_id_that_it_declared(memory, connect):
    client, web = connect(memory, advertise="10.0.0.5"), Instance("web", "0.0.0.0", 80)
    (registrar := client.registrar("owner")).register(web).wait_ready()
    registrar.deregister(web.name, web.id)
    reaches(client.watch_service("web"), {})


def test_named_ports_reach_watchers_relays_the_cache_and_pickles(
    real, host, connect, name, tmp_path
):
    web = Instance(name, "h", 80, ports={"grpc": 9000, "admin.v2": "9001"})
    assert web.ports == {"grpc": 9000, "admin.v2": 9001} and pickle.loads(pickle.dumps(web)) == web
    connect(real).register(web).wait_ready()
    for share in (False, host.folder):
        with connect(real, share=share, cache_dir=tmp_path) as client:
            reaches(client.watch_service(name), {web.id: web})
    cached = connect(real, cache_dir=tmp_path).watch_service(name)._watch.get()._cache._file
    assert dict(cached.load()[0]) == {web.id: web} and hash(web)


@pytest.mark.parametrize(
    ("ports", "cause"),
    [([9000], "must be a dict"), ({"a=b": 1}, "cannot name a port"), ({"a": 0}, "not a port")],
)
def test_bad_ports_are_refused(ports, cause):
    with pytest.raises(ConfigError, match=cause):
        Instance("web", "h", 80, ports=ports)
