"""Metrics for prometheus_client: `REGISTRY.register(DiscoveryCollector(client))`."""

import collections
import enum
import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._client import Client
from .._clock import now
from .._status import RegistrationState, State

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
        pid = str(os.getpid())
        yield from self._watches(pid)
        yield from self._session(pid)
        yield self._registrations(pid)

    def _watches(self, pid: str) -> Iterator[Metric]:
        statuses = {}
        for watcher in self._client._all_watchers():
            watch, target = watcher._watch.get(), watcher._target
            if watch.started_at is not None:
                name = "".join(attrs.astuple(target)).encode(errors="backslashreplace").decode()
                statuses[pid, type(target).__name__.lower(), name] = watch.replica.status()
        labels = ["pid", "kind", "target"]
        states = {values: status.state for values, status in statuses.items()}
        yield _states("discovery_watch_state", "The watcher's state", labels, states)
        for family, field, name, text in _WATCH_NUMBERS:
            metric = family(f"discovery_watch_{name}", text, labels=labels)
            for values, status in statuses.items():
                metric.add_metric(values, getattr(status, field))
            yield metric

    def _session(self, pid: str) -> Iterator[Metric]:
        heartbeat = self._client._runtime.get().heartbeat
        if not heartbeat.thread.started:
            return
        status = heartbeat.status()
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
        desk = self._client._runtime.get().desk
        counts: dict[str, collections.Counter[enum.Enum]] = {}
        for claim in list(desk.ledger.claims.values()):
            state = claim.status(now(), desk.settings.ttl).state
            counts.setdefault(claim.key[0], collections.Counter())[state] += 1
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
