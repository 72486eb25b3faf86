"""Options and names as people type them."""

from datetime import timedelta

import pytest

from discovery import Check, Client, ConfigError, Instance, NotReady
from discovery.contrib.gunicorn import install
from testbed.meddlers import ConsulMeddler
from tests.support.commands import DISCOVERY, prints, running


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("5s", 5),
        (" 5 s", 5),
        ("500ms", 0.5),
        ("1m30s", 90),
        ("1.5h", 5400),
        ("1e1", 10),
        (timedelta(seconds=5), 5),
    ],
)
def test_a_duration_may_have_a_unit(typed, seconds):
    assert Client("memory://", ttl=typed).backend.settings.ttl == seconds
    assert Check(print, interval=typed).interval == seconds
    if isinstance(typed, str):
        assert Client(f"memory://?ttl={typed}").backend.settings.ttl == seconds


@pytest.mark.parametrize("typed", ["5M", "1m30", "-5s", "s", "5us", timedelta(0), "9" * 5000 + "s"])
def test_a_duration_that_is_not_clear_is_refused(typed):
    with pytest.raises(ConfigError, match="number of seconds"):
        Client("memory://", ttl=typed)


@pytest.mark.parametrize(("word", "value"), [("no", 0), ("OFF", 0), ("yes", 1), (False, 0)])
def test_a_flag_may_be_a_word(word, value):
    assert Client("consul+https://a", verify=word).backend._tls.verify == value


def test_consuls_own_short_names_work():
    options = Client("consul://a?dc=eu &ns=team").backend.settings.options
    assert options == {"datacenter": "eu", "namespace": "team"}
    assert (
        Client("consul://a?datacenter=us", dc="eu").backend.settings.options["datacenter"] == "eu"
    )
    with pytest.raises(ConfigError, match="the same option"):
        Client("consul://a?dc=eu&datacenter=us")


@pytest.mark.parametrize("separator", "?;,# ")
def test_an_option_inside_another_is_refused(separator):
    with pytest.raises(ConfigError, match=r"ttl= has become a part of root.*'&'"):
        Client(f"etcd://a?root=/a{separator}ttl=5")


def test_a_value_may_look_like_an_option_if_it_is_encoded():
    assert Client("etcd://a?root=/a%3Fttl=5").backend.settings.options["root"] == "/a?ttl=5"


def test_space_around_a_service_name_is_dropped(memory, connect):
    client = connect(memory)
    client.register(Instance(" api\n", "127.0.0.1", 80)).wait_ready()
    assert client.watch_service("api ") is client.watch_service("api")
    assert client.watch_service("api ").select().name == "api"
    with pytest.raises(ConfigError, match="non-empty"):
        client.watch_service(" ")


@pytest.mark.parametrize(
    ("variable", "endpoint"),
    [
        ("https://consul.example.com", "https consul.example.com:443"),
        ("http://consul.example.com/", "http consul.example.com:80"),
        ("https://[::1]", "https [::1]:443"),
        ("https://consul.example.com:8501/consul", "https consul.example.com:8501"),
        ("consul.example.com", "http consul.example.com:8500"),
    ],
)
def test_consuls_address_variable_is_read_as_its_command_does(monkeypatch, variable, endpoint):
    monkeypatch.setenv("CONSUL_HTTP_ADDR", variable)
    assert [f"{e.transport} {e}" for e in Client("consul://").backend.endpoints] == [endpoint]
    assert Client("consul+https://a").backend.endpoints[0].port == 8500


def test_a_path_in_consuls_address_variable_is_a_prefix(consul, keep, connect, name, monkeypatch):
    gateway = keep(ConsulMeddler(consul.server))
    forward = gateway._forward
    gateway._forward = lambda method, url, *rest: forward(method, url[len("/consul") :], *rest)
    monkeypatch.setenv("CONSUL_HTTP_ADDR", f"http://{gateway.address}/consul/")
    client = connect("consul://")
    client.register(Instance(name, "127.0.0.1", 80)).wait_ready()
    assert client.watch_service(name).select().port == 80
    assert client.backend.identity() != connect(gateway).backend.identity()


def test_a_mistyped_datacenter_is_named_beside_those_that_exist(consul, connect):
    with pytest.raises(NotReady, match=r"datacenter 'dc2'\. It knows dc1\."):
        connect(consul, datacenter="dc2").watch_service("web").wait_ready(1)


def test_consul_refuses_a_decoder():
    with pytest.raises(ConfigError, match="takes no decode="):
        Client("consul://", decode=print)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"check": Check(print)}, "check must be a path or a URL"),
        ({"decode": print}, "text or a number"),
    ],
)
def test_the_gunicorn_hook_says_what_it_takes(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        install({}, register=Instance("web", "a", 80), ttl=timedelta(seconds=5), **arguments)


def test_the_register_command_says_that_nobody_sees_a_memory_registry(keep):
    command = [*DISCOVERY, "register", "web", "a:80", "--url", "memory://", "--check", "none"]
    prints(keep(running(command)), "no other process can see")
