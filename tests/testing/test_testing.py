"""`discovery.testing`, as an application's tests use it: with no sleep, at the default ttl."""

import subprocess
import sys

import pytest

import discovery
from discovery import Instance, State


def test_what_is_added_is_there_at_once(discovery_registry):
    with discovery.Client() as client:  # from DISCOVERY_URL, as the app would make it
        api, heard = client.watch_service("api"), []
        api.subscribe(heard.append)
        for port in range(1, 20):
            instance = discovery_registry.add("api", f"10.0.0.5:{port}", tags=["v2"])
            assert api.select() == instance and instance.id in heard[-1].added
            discovery_registry.remove(instance)
            assert not api.snapshot()


def test_an_outage(discovery_registry):
    client = discovery_registry.client()
    flags, members = client.watch_prefix("flags/"), client.watch_members()
    flags.wait_ready()
    members.wait_ready()
    with discovery_registry.outage():
        discovery_registry.put("flags/a", "1")
        assert (
            flags.status.state is members.status.state is client.session.status.state is State.STALE
        )
        assert not flags.snapshot()
        with pytest.raises(discovery.StaleSnapshot):
            flags.snapshot(max_age=10)
    assert flags.status.state is client.session.status.state is State.LIVE
    assert dict(flags.snapshot()) == {"flags/a": b"1"}


def test_a_compaction(discovery_registry):
    everything, heard = discovery_registry.client().watch_prefix(""), []
    everything.subscribe(heard.append)
    everything.wait_ready()
    for count in (1, 2):
        discovery_registry.compact()
        assert (everything.status.resyncs, len(heard)) == (count, 1)


def test_an_expired_session(discovery_registry):
    client, heard = discovery_registry.client(), []
    client.register(Instance("web", "10.0.0.5", 80)).wait_ready()
    client.watch_service("web").subscribe(lambda change: heard.append(len(change.snapshot)))
    client.watch_service("web").wait_ready()
    discovery_registry.expire_sessions()
    assert (heard[-2:], client.session.status.expirations) == ([0, 1], 1)


def test_the_fixture_reaches_a_client_that_was_made_at_import(tmp_path, monkeypatch):
    (tmp_path / "test_app.py").write_text("""
import discovery, pytest
api = discovery.Client().watch_service("api")

@pytest.mark.parametrize("port", [1, 2])
def test_it(discovery_registry, port):
    instance = discovery_registry.add("api", f"host:{port}")
    assert list(api.snapshot().values()) == [instance]
""")
    monkeypatch.setenv("DISCOVERY_URL", "memory://tests")
    command = [sys.executable, "-m", "pytest", "-q"]
    assert "2 passed" in subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
