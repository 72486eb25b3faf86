"""The Django app and the Flask extension, without a server."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import flask
import pytest

from discovery import ConfigError
from discovery.contrib.flask import Discovery
from testbed.cable import Cable

EXAMPLES = Path(__file__).parent.parent.parent / "docs" / "examples"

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
