"""Metrics for prometheus_client: `REGISTRY.register(DiscoveryCollector(client))`."""

import collections
import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from discovery import Client, Closed, RegistrationState, ServiceWatcher, State, Status
from discovery.backend import Backend
from discovery.relay import status as relay_status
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
_TRAFFIC = {
    "requests": "Attempts to call an instance, retries included",
    "failures": "Attempts that failed",
    "retries": "Attempts that followed a failed one",
    "ejections": "Times that an instance was ejected",
    "retries_refused": "Retries that were over the budget",
}


class DiscoveryCollector(Collector):
    """A Prometheus collector for the watches, session, registrations and calls of a client.

    It reports on what runs in this process, and starts nothing itself. For several clients, give a
    dict: each key becomes the label `client`. With `host=True`, it also reports the watches of the
    host's relay, which are the same for every worker.
    """

    def __init__(self, client: Client | Mapping[str, Client], *, host: bool = False) -> None:
        named = client.items() if isinstance(client, Mapping) else [(None, client)]
        self._reports = {name: _Report(each, host) for name, each in named}

    def describe(self) -> list[Metric]:
        """Name one metric, so that a second collector, whose series would clash, is refused."""
        return [GaugeMetricFamily("discovery_watch_state", "The watcher's state")]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, report in self._reports.items():
            for metric in _labelled(report.collect(), {} if name is None else {"client": name}):
                if (first := families.setdefault(metric.name, metric)) is not metric:
                    first.samples += metric.samples
        return iter(families.values())


class _Report:
    def __init__(self, client: Client, host: bool) -> None:
        self._client = client
        self._host = host

    def collect(self) -> Iterator[Metric]:
        # Each worker has its own watches, and a scrape reaches just one of them.
        pid = str(Process().pid)
        yield from self._watches(pid)
        yield from self._session(pid)
        yield self._registrations(pid)
        yield from self._traffic(pid)
        if self._host:
            for backend in (backends := self._client.backends):
                label = {"registry": backend.identity()} if len(backends) > 1 else {}
                yield from _labelled(self._relay(backend), label)

    def _watches(self, pid: str) -> Iterator[Metric]:
        watchers = self._client.watchers.items()
        statuses = {
            (pid, *_labels(t)): watcher.status for t, watcher in watchers if watcher.started
        }
        labels = ["pid", "kind", "target"]
        yield from _watch_metrics("discovery_watch", labels, statuses)
        shared = GaugeMetricFamily(
            "discovery_watch_shared", "1 if the watch goes through the host's relay", labels=labels
        )
        for values, status in statuses.items():
            shared.add_metric(values, status.shared)
        yield shared
        if len(backends := self._client.backends) > 1:
            sources = {
                (*values, backend.identity()): source
                for values, status in statuses.items()
                for backend, source in zip(backends, status.sources, strict=False)
            }
            yield from _watch_metrics("discovery_source", [*labels, "registry"], sources)

    def _traffic(self, pid: str) -> Iterator[Metric]:
        watchers = {
            _labels(target)[1]: watcher
            for target, watcher in self._client.watchers.items()
            if isinstance(watcher, ServiceWatcher) and watcher.started
        }
        counts = {service: watcher.traffic for service, watcher in watchers.items()}
        selectable = GaugeMetricFamily(
            "discovery_selectable_instances", "Listed, and not draining", labels=["pid", "service"]
        )
        avoided = GaugeMetricFamily(
            "discovery_avoided_instances",
            "Instances that get few requests or none, by the reason",
            labels=["pid", "service", "reason"],
        )
        for service, watcher in watchers.items():
            selectable.add_metric([pid, service], _count_selectable(watcher))
            for reason, count in counts[service].avoided.items():
                avoided.add_metric([pid, service, reason], count)
        yield from (selectable, avoided)
        for field, text in _TRAFFIC.items():
            metric = CounterMetricFamily(f"discovery_{field}", text, labels=["pid", "service"])
            for service, traffic in counts.items():
                metric.add_metric([pid, service], getattr(traffic, field))
            yield metric

    def _relay(self, backend: Backend) -> Iterator[Metric]:
        found = relay_status(backend)
        up = found is not None and found.error is None
        yield GaugeMetricFamily("discovery_relay_up", "1 if the host's relay answers", up)
        if found and up:
            yield GaugeMetricFamily("discovery_relay_workers", "Its workers", len(found.workers))
            # Watches that differ only in their limits have the same labels. The stalest wins.
            watches = sorted(found.watches, key=lambda watch: watch.status.age)
            statuses = {(*_labels(w.target), f"{w.ttl:g}"): w.status for w in watches}
            yield from _watch_metrics("discovery_host_watch", ["kind", "target", "ttl"], statuses)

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


def _labelled(metrics: Iterator[Metric], labels: Mapping[str, str]) -> Iterator[Metric]:
    for metric in metrics:
        for sample in metric.samples:
            sample.labels.update(labels)
        yield metric


def _count_selectable(watcher: ServiceWatcher) -> int:
    with contextlib.suppress(Closed):
        if watcher.status.entries:  # or `snapshot` might wait for the first sync
            return sum(not instance.draining for instance in watcher.snapshot().values())
    return 0


def _labels(target: Any) -> tuple[str, str]:
    return target.kind, "".join(attrs.astuple(target)).encode(errors="backslashreplace").decode()


def _watch_metrics(
    prefix: str, labels: list[str], statuses: Mapping[Any, Status]
) -> Iterator[Metric]:
    states = {values: status.state for values, status in statuses.items()}
    yield _states(f"{prefix}_state", "The watcher's state", labels, states)
    for family, field, name, text in _WATCH_NUMBERS:
        metric = family(f"{prefix}_{name}", text, labels=labels)
        for values, status in statuses.items():
            metric.add_metric(values, getattr(status, field))
        yield metric


def _states(name: str, text: str, labels: list[str], states: Mapping[Any, State]) -> Metric:
    metric = GaugeMetricFamily(name, f"{text}: 1 for the current one", labels=[*labels, "state"])
    for values, current in states.items():
        for state in State:
            metric.add_metric([*values, state.value], state is current)
    return metric
