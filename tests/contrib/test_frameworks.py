"""The Django app and the Flask extension, without a server."""

import os
import subprocess
import sys
import threading

import flask
import pytest

from discovery import ConfigError
from discovery.contrib.flask import Discovery
from discovery.contrib.requests import ServiceUnavailable, session
from discovery.testing import MemoryRegistry
from discovery.toolkit import AppClient
from testbed.cable import Cable
from tests.support.manual import EXAMPLES
from tests.support.waiting import eventually

MANAGE = """
import sys, threading
from django.core.management import execute_from_command_line
from django_app import settings
exec(sys.argv[1])
execute_from_command_line(["manage.py", *sys.argv[2:]])
print("threads:", threading.active_count())
"""


def manage(*arguments, settings="", url="memory://", cwd=None):
    env = {**os.environ, "PYTHONPATH": str(EXAMPLES), "DISCOVERY_URL": url}
    env["DJANGO_SETTINGS_MODULE"] = "django_app.settings"
    command = [sys.executable, "-c", MANAGE, settings, *arguments]
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=60)
    return result.stdout + result.stderr


@pytest.mark.parametrize("command", ["migrate", "check", "test"])
def test_management_commands_start_no_thread_and_make_no_connection(real, keep, command, tmp_path):
    cable = keep(Cable(real.kind, real.server))
    assert "threads: 1" in manage(command, url=cable.url, cwd=tmp_path)
    assert cable.accepted == 0


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("'etcd://a'", "must be a dict"),
        ("{'URL': 'etcd://a', 'TTL': 5}", "no key 'TTL'"),
        ("{'URL': 'etdc://a'}", "no backend handles etdc://"),
        ("{'URL': 'etcd://a', 'OPTIONS': {'tll': 5}}", "Did you mean 'ttl'"),
        ("{'URL': 'consul://a', 'SERVICES': ['..']}", "cannot address"),
    ],
)
def test_a_bad_setting_is_a_system_check_error(setting, cause):
    output = manage("check", settings=f"settings.DISCOVERY = {setting}; settings.ROOT_URLCONF = ''")
    assert "discovery.E001" in output and cause in output


@pytest.mark.parametrize(("url", "id"), [("memory://", "W001"), ("etcd://a", "W002")])
def test_deployment_checks(url, id):
    assert f"discovery.{id}" in manage("check", "--deploy", "--tag=discovery", url=url)


def test_a_django_test_can_override_the_setting_and_see_the_health_view(tmp_path):
    (tmp_path / "test_it.py").write_text("""
from django.test import SimpleTestCase
from discovery.testing import MemoryRegistry

class Test(SimpleTestCase):
    def test_health(self):
        with MemoryRegistry() as registry:
            setting = {"URL": registry.url, "SERVICES": ["api"], "HEALTH_MAX_AGE": "5"}
            with self.settings(DISCOVERY=setting):
                self.client.get("/health")
                registry.add("api", "host:80")
                reply = self.client.get("/health")
                assert reply.status_code == 200
                assert reply.json()["watches"]["service 'api'"]["entries"] == 1
                with registry.outage():
                    assert self.client.get("/health").status_code == 503
""")
    output = manage("test", cwd=tmp_path)
    assert "Ran 1 test" in output and "threads: 1" in output


def flask_app(registry, **config):
    app = flask.Flask(__name__)
    app.config.update(DISCOVERY_URL=registry.url, DISCOVERY_HEALTH_PATH="/health", **config)
    return app


def test_one_flask_extension_serves_several_apps_and_starts_nothing(discovery_registry):
    extension, threads, clients = Discovery(), threading.active_count(), set()
    for _ in range(2):
        extension.init_app(app := flask_app(discovery_registry, DISCOVERY_SERVICES="a, b"))
        with app.app_context():
            clients.add(extension.client)
            assert len(extension.client.watchers) == 2
    assert (len(clients), threading.active_count()) == (2, threads)
    with pytest.raises(ConfigError, match="context"):
        _ = extension.client


def test_health_fails_with_nothing_to_serve_but_not_when_merely_stale(discovery_registry, keep):
    app = flask_app(discovery_registry, DISCOVERY_SERVICES=["api"])
    keep(Discovery(app).client)

    def health():
        reply = app.test_client().get("/health")
        assert "memory" not in reply.text
        return reply.status_code, reply.json["status"]

    with discovery_registry.outage():
        assert health() == (503, "failing")
    assert health() == (200, "ok")
    with discovery_registry.outage():
        assert health() == (200, "stale")


APP_TESTS = """
import contextlib, pytest
from tests.support.upstreams import Upstream
{setup}

@pytest.mark.parametrize("round", range(3))
def test_a_call(discovery_registry, round):
    assert get("/health").status_code in (200, 503)
    with Upstream() as upstream, {around}:
        discovery_registry.add("api", f"127.0.0.1:{{upstream.port}}")
        assert get("/").status_code == 200 and len(upstream.requests) == 1
        assert client().watch_service("api").traffic.requests == 1
        with discovery_registry.outage():
            assert b"stale" in (reply := get("/health")).{body} and reply.status_code == 200

def test_afterwards_the_settings_hold_again():
    assert client().backend.settings.url.backend == "consul"
"""
DJANGO = """
import django, django.test
django.setup()
import django_app.urls
from discovery.contrib.django import get_client as client
get = django.test.Client(HTTP_HOST="localhost").get
"""
FLASK = """
import flask_app
get, client = flask_app.app.test_client().get, lambda: flask_app.registry.client
"""
OVERRIDE = "django.test.override_settings(DISCOVERY={'URL': %s, 'SERVICES': 'api'})"


@pytest.mark.parametrize(
    ("setup", "around"),
    [
        (FLASK, "contextlib.nullcontext()"),
        (DJANGO, "contextlib.nullcontext()"),
        (DJANGO, OVERRIDE % "discovery_registry.url"),
        (DJANGO, OVERRIDE % "'etcd://127.0.0.1:1'"),
    ],
    ids=["flask", "django", "django with a memory URL", "django with another URL"],
)
def test_the_fixture_reaches_the_examples_although_they_name_a_registry(
    consul, keep, tmp_path, setup, around
):
    cable, body = keep(Cable("consul", consul.server)), "data" if setup == FLASK else "content"
    (tmp_path / "test_app.py").write_text(APP_TESTS.format(setup=setup, around=around, body=body))
    env = {**os.environ, "PYTHONPATH": f"{EXAMPLES}:{EXAMPLES.parent.parent}"}
    env |= {
        "DISCOVERY_URL": f"{cable.url}?token=t",
        "DJANGO_SETTINGS_MODULE": "django_app.settings",
    }
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert "4 passed" in result.stdout, result.stdout
    assert cable.accepted == 0


def test_listeners_follow_an_apps_client_to_another_registry(keep):
    app, heard = AppClient("memory://first", {}), []
    keep(app.client).put("k", "first")
    app.client.watch_prefix("k").subscribe(lambda change: heard.append(dict(change.snapshot)))
    eventually(lambda: heard)
    (registry := keep(MemoryRegistry())).put("k", "second")
    with AppClient.redirect(registry.url):
        eventually(lambda: heard == [{"k": b"first"}, {"k": b"second"}])


@pytest.mark.parametrize("declared", [["api"], []])
def test_only_what_the_app_has_declared_decides_its_health(discovery_registry, keep, declared):
    app = flask_app(discovery_registry, DISCOVERY_SERVICES=declared)
    app.config["DISCOVERY_OPTIONS"] = {"ready_timeout": 0}
    client = keep(Discovery(app).client)
    client.watch_service("api").wait_ready()
    with discovery_registry.outage():
        with pytest.raises(ServiceUnavailable):
            session(client).get("http://mistyped.service/")
        reply = app.test_client().get("/health")
        assert (reply.status_code, reply.json["pid"]) == (200, os.getpid())
        assert reply.json["watches"]["service 'mistyped'"]["state"] == "starting"
        client.watch_service("db")
        assert app.test_client().get("/health").status_code == (200 if declared else 503)
