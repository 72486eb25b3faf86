"""URLs and options."""

import subprocess
import sys

import pytest

from discovery import Client, ConfigError


def test_the_url_comes_from_the_environment_or_is_asked_for(monkeypatch):
    with pytest.raises(ConfigError, match="DISCOVERY_URL"):
        Client()
    monkeypatch.setenv("DISCOVERY_URL", "etcd://a:1")
    assert repr(Client()) == "<Client of etcd://a:1>"
    assert repr(Client("consul://b")) == "<Client of consul://b:8500>"


def test_an_unknown_scheme_names_the_known_ones():
    with pytest.raises(ConfigError, match=r"zookeeper://.*consul://, etcd://, .*memory://"):
        Client("zookeeper://a")


@pytest.mark.parametrize(("scheme", "module"), [("etcd", "h2"), ("consul", "consul")])
def test_a_missing_extra_names_the_remedy(scheme, module):
    code = (
        f"import sys, discovery; sys.modules[{module!r}] = None; discovery.Client('{scheme}://a')"
    )
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ConfigError" in stderr and f'pip install ".[{scheme}]"' in stderr


def test_options_come_from_the_url_and_arguments_win():
    settings = Client("etcd://a?ttl=5&audit_interval=7&root=/x", ttl="6").backend.settings
    assert (settings.ttl, settings.audit_interval, settings.options["root"]) == (6, 7, "/x")


def test_the_root_separates_registries(memory, connect):
    memory.put("/elsewhere/web/a", b"127.0.0.1:80")
    assert list(connect(memory, root="/elsewhere/").watch_service("web").snapshot()) == ["a"]
    assert list(connect(memory).watch_service("web").snapshot()) == []
