"""Metrics for prometheus_client: `REGISTRY.register(DiscoveryCollector(client))`."""

import collections
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from discovery import Client, RegistrationState, State
from discovery.toolkit import Process

from ._extras import needing

with needing("prometheus-client"):
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

__all__ = ["DiscoveryCollector"]

_WATCH_NUMBERS = (
    (GaugeMetricFamily, "age", "age_seconds", "Time since the snapshot was last proven current"),
    (GaugeMetricFamily, "entries", "entries", "Entries in the snapshot"),
    (GaugeMetricFamily, "skipped", "skipped_records", "Malformed records that are left out"),
    (CounterMetricFamily, "resumes", "resumes", "Reconnects that continued from the revision"),
    (CounterMetricFamily, "resyncs", "resyncs", "Times that everything was read again"),
    (CounterMetricFamily, "repairs", "repairs", "Resyncs that a proof or an audit forced"),
)


class DiscoveryCollector(Collector):
    """Reports on what runs in this process, and starts nothing itself."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        # Each worker has its own watches, and a scrape reaches just one of them.
        pid = str(Process().pid)
        yield from self._watches(pid)
        yield from self._session(pid)
        yield self._registrations(pid)

    def _watches(self, pid: str) -> Iterator[Metric]:
        statuses = {}
        for target, watcher in self._client.watchers.items():
            if watcher.started:
                name = "".join(attrs.astuple(target)).encode(errors="backslashreplace").decode()
                statuses[pid, target.kind, name] = watcher.status
        labels = ["pid", "kind", "target"]
        states = {values: status.state for values, status in statuses.items()}
        yield _states("discovery_watch_state", "The watcher's state", labels, states)
        for family, field, name, text in _WATCH_NUMBERS:
            metric = family(f"discovery_watch_{name}", text, labels=labels)
            for values, status in statuses.items():
                metric.add_metric(values, getattr(status, field))
            yield metric

    def _session(self, pid: str) -> Iterator[Metric]:
        if not self._client.session.started:
            return
        status = self._client.session.status
        yield _states(
            "discovery_session_state", "The session's state", ["pid"], {(pid,): status.state}
        )
        age = GaugeMetricFamily(
            "discovery_session_age_seconds", "Time since the registry answered", labels=["pid"]
        )
        age.add_metric([pid], status.age)
        expirations = CounterMetricFamily(
            "discovery_session_expirations", "Sessions that the registry dropped", labels=["pid"]
        )
        expirations.add_metric([pid], status.expirations)
        yield from (age, expirations)

    def _registrations(self, pid: str) -> Metric:
        counts: dict[str, collections.Counter[enum.Enum]] = {}
        for (service, _), registration in self._client.registrations.items():
            counts.setdefault(service, collections.Counter())[registration.status.state] += 1
        metric = GaugeMetricFamily(
            "discovery_registrations", "Registrations by state", labels=["pid", "service", "state"]
        )
        for service, by_state in counts.items():
            for state in RegistrationState:
                metric.add_metric([pid, service, state.value], by_state[state])
        return metric


def _states(name: str, text: str, labels: list[str], states: Mapping[Any, State]) -> Metric:
    metric = GaugeMetricFamily(name, f"{text}: 1 for the current one", labels=[*labels, "state"])
    for values, current in states.items():
        for state in State:
            metric.add_metric([*values, state.value], state is current)
    return metric
