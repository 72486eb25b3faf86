"""Naming several registries, and keeping each one's secrets from the others."""

import json

import flask
import pytest

from discovery import Client, ConfigError
from discovery.contrib.flask import Discovery
from discovery.contrib.prometheus import DiscoveryCollector
from testbed.meddlers import ConsulMeddler
from tests.support.commands import invoke, python, running
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually, reaches
from tests.support.webservers import gunicorn


def described(client):
    return [(each.backend.identity(), each._is_fallback) for each in client._parts]


ALL = [
    ("etcd a:2379 b:2379", False),
    ("consul c:8500", False),
    ("consul c:8500 datacenter=2", True),
]


@pytest.mark.parametrize(
    "text",
    [
        "etcd://a,b consul://c fallback=consul://c?dc=2",
        "'etcd://a, etcd://b\n  consul://c\tfallback=consul://c?dc=2 '",
        "fallback=consul://c?dc=2 etcd://a,b?ttl=1 consul://c fallback=",
    ],
)
def test_the_variable_says_both_forms(monkeypatch, text):
    monkeypatch.setenv("DISCOVERY_URL", text)
    assert described(Client()) == ALL


def test_so_do_the_arguments():
    assert described(Client(("etcd://a,b", "", "consul://c"), fallback=["consul://c?dc=2"])) == ALL
    assert described(Client(["consul://c"], fallback="")) == ALL[1:2]
    assert len(Client("file:///a folder/services.json").backends) == 1


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("consul://a?token=s3cret,etcd://root:s3cret@b", "with a space"),
        ("consul://a?token=s3cret, consul://b", "with a space"),
        ("consul://a?token=s3cret;consul://b", "with a space"),
        ("consul://a?token=x,fallback=etcd://root:s3cret@b", "with a space"),
        ("consul://a?token=s3cret fallback= consul://b", "with a space"),
        ("consul://a fallback = consul://b?token=s3cret", "with a space"),
        ("consul://a,etcd://b", "with a space"),
        ('["consul://a?token=s3cret", "etcd://b"]', "with a space"),
        ("fallback=consul://a", "needs a main registry"),
        ("consul://a?token=s3cret consul://a:8500", "named twice"),
        ({"consul://a"}, "must be text"),
    ],
)
def test_what_cannot_be_meant_is_refused(url, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        Client(url)
    assert "s3cret" not in str(caught.value)


def test_a_keyword_goes_to_all_that_it_means_the_same_for_or_to_the_one_that_has_it():
    def decode(name, key, value):
        return None

    client = Client("consul://a etcd://b?ttl=5", token="t", root="/r", max_entries=7, decode=decode)
    consul, etcd = (each.settings for each in client.backends)
    assert (consul.options, etcd.options) == ({"token": "t"}, {"root": "/r"})
    assert (consul.ttl, etcd.ttl, consul.max_entries, etcd.max_entries) == (10, 5, 7, 7)
    assert (consul.decode, etcd.decode) == (None, decode)
    with pytest.raises(ConfigError, match="no option 'tokn'"):
        Client("consul://a etcd://b", tokn="t")


@pytest.mark.parametrize(
    ("url", "keyword"),
    [
        ("consul://a consul://b", "token"),
        ("consul://a fallback=consul://b", "token_file"),
        ("consul://a consul+https://a", "token"),
        ("consul://a etcd://b", "key_file"),
        ("consul://a consul://b", "dc"),
    ],
)
def test_a_keyword_that_could_mean_several_is_refused(url, keyword):
    with pytest.raises(ConfigError, match=f"{keyword}= could be meant for several"):
        Client(url, **{keyword: "x"})


@pytest.mark.parametrize(
    "variable",
    [
        "CONSUL_HTTP_TOKEN",
        "CONSUL_HTTP_TOKEN_FILE",
        "CONSUL_HTTP_AUTH",
        "CONSUL_CACERT",
        "ETCDCTL_USER",
        "ETCDCTL_PASSWORD",
    ],
)
def test_so_is_a_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "me:s3cret")
    login = "me@" * (variable == "ETCDCTL_PASSWORD")
    kind = "etcd" if "ETCD" in variable else "consul"
    with pytest.raises(ConfigError, match=rf"\${variable} could be meant for several"):
        Client(f"{kind}://{login}a", fallback=f"{kind}://{login}b")
    Client([f"etcd://{login}a", "consul://b"])


def test_a_variable_does_not_pass_to_a_later_registry_of_its_kind(monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "local")
    with pytest.raises(ConfigError, match="CONSUL_HTTP_TOKEN"):
        Client("consul://a?token=own", fallback="consul://remote")


def test_a_token_reaches_only_its_own_registry(consul, keep, connect, monkeypatch):
    class Listener(ConsulMeddler):
        def _forward(self, method, url, headers, body, port):
            self.tokens.add(headers["X-Consul-Token"])
            return super()._forward(method, url, headers, body, port)

    first, second = (keep(Listener(consul.server)) for _ in range(2))
    first.tokens, second.tokens = set(), set()
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "local")
    connect(first, fallback=f"{second.url}?token=remote").watch_service("a").wait_ready()
    assert (first.tokens, second.tokens) == ({"local"}, {"remote"})
    Client("consul://", fallback="consul://?dc=2", token="x")  # one agent leads to both


def test_flask_says_both_forms_and_its_health_page_and_the_metrics_show_each(a, b, keep):
    app = flask.Flask("app")
    app.config.update(DISCOVERY_URL=[a.url], DISCOVERY_OPTIONS={"fallback": b.url})
    app.config.update(DISCOVERY_SERVICES=["api"], DISCOVERY_HEALTH_PATH="/health")
    (client := keep(Discovery(app).client)).watch_service("api").wait_ready()
    with b.outage():
        report = app.test_client().get("/health")
        samples = [s for metric in DiscoveryCollector(client).collect() for s in metric.samples]
    sources = report.json["watches"]["service 'api'"]["sources"]
    assert (report.status_code, [each["state"] for each in sources]) == (200, ["live", "stale"])
    states = (s.labels for s in samples if s.name == "discovery_source_state" and s.value)
    assert {each["registry"]: each["state"] for each in states} == {
        client.backends[0].identity(): "live",
        client.backends[1].identity(): "stale",
    }


def test_django_says_both_forms():
    program = """
        import django
        from django.conf import settings
        setting = {"URL": ["memory://a", "memory://b"], "OPTIONS": {"FALLBACK": "memory://c"}}
        settings.configure(DISCOVERY=setting, INSTALLED_APPS=["discovery.contrib.django"])
        django.setup()
        from discovery.contrib.django import get_client
        print(len(get_client().watch_service("api").status.sources))
    """
    assert python(program).stdout == "3\n"


def test_gunicorn_registers_in_each(etcd, consul, keep, connect, name, tmp_path):
    arguments = f"register={name!r}, url={[etcd.url, consul.url]}, fallback=['memory://'], drain=0"
    config = f"from discovery.contrib.gunicorn import install\ninstall(globals(), {arguments})"
    (tmp_path / "conf.py").write_text(config)
    (tmp_path / "app.py").write_text("def app(environ, start): start('200 OK', []); return []")
    address = f"127.0.0.1:{reserve_port(keep)}"
    command = gunicorn("app:app", f"--bind={address}", "--config=conf.py", "--workers=1")
    process = keep(running(command, cwd=tmp_path))
    views = [connect(each).watch_service(name) for each in (etcd, consul)]
    try:
        for each in views:
            reaches(each, {address})
    finally:
        process.terminate()
        process.wait(30)
    eventually(lambda: not any(each.snapshot() for each in views), within=2)


def test_the_commands_show_each_registry(etcd, consul, name):
    etcd.add_instance(name, "a", 1)
    consul.add_instance(name, f"{name}-b", 2)
    urls = ["--url", etcd.url, "--url", consul.url]

    def lines(*command):
        return [json.loads(each) for each in invoke(*command, *urls, "--json").stdout.splitlines()]

    def kinds(rows):
        return list(dict.fromkeys(each["registry"].split()[0] for each in rows))

    assert [each["value"]["id"] for each in lines("list", name)] == ["a", f"{name}-b"]
    assert kinds(lines("list", name, "--all")) == ["etcd", "consul"]
    assert kinds(row for row in lines("services") if row["service"] == name) == ["etcd", "consul"]
    assert kinds(row for row in lines("doctor", "--service", name)) == ["etcd", "consul"]
    report = invoke("doctor", *urls, "--url", "fallback=etcd://127.0.0.1:1")
    assert report.returncode == 1 and "== etcd 127.0.0.1:1\n" in report.stdout
    assert "one registry" in invoke("relay", *urls).stderr
