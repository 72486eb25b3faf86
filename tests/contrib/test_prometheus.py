"""The Prometheus collector."""

import os
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from discovery import Instance
from discovery.contrib.prometheus import DiscoveryCollector


def test_a_scrape_starts_nothing(discovery_registry):
    client, registry = discovery_registry.client(), CollectorRegistry()
    client.watch_service("api")
    threads = threading.active_count()
    registry.register(DiscoveryCollector(client))
    assert b"{" not in generate_latest(registry)
    assert threading.active_count() == threads


def test_it_reports_watches_the_session_and_registrations(discovery_registry):
    client, registry = discovery_registry.client(), CollectorRegistry()
    registry.register(DiscoveryCollector(client))
    client.register(Instance("api", "a", 80)).wait_ready()
    for watcher in (
        client.watch_service("api"),
        client.watch_prefix('"\n\udcff'),
        client.watch_members(),
    ):
        watcher.wait_ready()
    discovery_registry.put("/services/api/bad", "no address")
    discovery_registry.expire_sessions()
    client.register(Instance("api", "a", 80)).wait_ready()
    discovery_registry.compact()

    def value(name, **labels):
        return registry.get_sample_value(f"discovery_{name}", {"pid": str(os.getpid()), **labels})

    def api(name, **labels):
        return value(f"watch_{name}", kind="service", target="api", **labels)

    assert value("registrations", service="api", state="visible") == 1
    with discovery_registry.outage():
        assert (api("state", state="stale"), api("state", state="live")) == (1, 0)
        assert value("session_state", state="stale") == 1
        assert api("age_seconds") >= 10 <= value("session_age_seconds")
    names = ("entries", "skipped_records", "resumes_total", "resyncs_total", "repairs_total")
    assert [api(name) for name in names] == [1, 1, 1, 1, 0]
    assert value("session_expirations_total") == 1
    assert b'kind="members"' in generate_latest(registry)


def test_two_clients_are_told_apart_and_two_collectors_are_refused(discovery_registry):
    clients, registry = (
        {name: discovery_registry.client() for name in ("eu", "us")},
        CollectorRegistry(),
    )
    registry.register(DiscoveryCollector(clients))
    for client in clients.values():
        client.watch_service("api").wait_ready()
    lines = generate_latest(registry).decode().splitlines()
    assert len(set(lines)) == len(lines)
    assert sum(line.startswith("discovery_watch_entries{client=") for line in lines) == 2
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(DiscoveryCollector(clients["eu"]))


def test_a_metric_shows_how_many_instances_can_be_selected(discovery_registry):
    client, registry = discovery_registry.client(), CollectorRegistry()
    registry.register(DiscoveryCollector(client))
    client.watch_service("api").wait_ready()
    labels, seen = {"pid": str(os.getpid()), "service": "api"}, []
    for draining in (False, True):
        for host in "ab":
            discovery_registry.add("api", f"{host}:80", draining=draining)
            seen.append(registry.get_sample_value("discovery_selectable_instances", labels))
    assert seen == [1, 2, 1, 0]
