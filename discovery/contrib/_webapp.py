"""What the Django app and the Flask extension have in common."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from discovery import Client, ConfigError, State, Status, Watcher
from discovery.toolkit import AppClient, Process, parse_seconds, parse_text

from ._http import started_by_calls


class WebApp:
    """A web app's client, from its settings. Making one starts nothing."""

    def __init__(self, url: Any, options: Any, services: Any, max_age: Any) -> None:
        self._app = AppClient(url or None, _options(options))
        self._declare(services, max_age)

    @property
    def client(self) -> Client:
        return self._app.client

    def configure(self, url: Any, options: Any, services: Any, max_age: Any) -> None:
        self._app.configure(url or None, _options(options))
        self._declare(services, max_age)

    def health(self) -> tuple[dict[str, object], int]:
        """Return a health report and its HTTP status. It names no server, as it may be public.

        A stale watch is not a failure by default. If it were, an outage of the registry would take
        every instance out of its load balancer at once.
        """
        watchers = self.client.watchers
        # A call can name any service, and one that is mistyped must not fail the whole app.
        deciding = self._declared or [w for w in watchers.values() if w not in started_by_calls]
        statuses = [watcher.status for watcher in deciding]
        failing = any(s.state is State.STARTING or s.age > self._max_age for s in statuses)
        stale = any(status.state is State.STALE for status in statuses)
        report: dict[str, object] = {
            "status": "failing" if failing else "stale" if stale else "ok",
            "pid": Process().pid,
            "session": self.client.session.status.state.value,
            "watches": {str(t): _describe(w.status) for t, w in watchers.items() if w.started},
        }
        return report, 503 if failing else 200

    def _declare(self, services: Any, max_age: Any) -> None:
        if isinstance(services, str):  # as from an environment variable
            services = [
                name for name in parse_text("SERVICES", services).split(",") if name.strip()
            ]
        if not isinstance(services, Iterable):
            raise ConfigError(f"SERVICES must be a list of names, not {services!r}")
        self._max_age = (
            math.inf if max_age in (None, "") else parse_seconds("HEALTH_MAX_AGE", max_age)
        )
        self._services = list(services)
        _ = self._declared  # so that a gunicorn worker finds the watchers when it boots

    @property
    def _declared(self) -> list[Watcher[Any]]:
        return [self.client.watch_service(name) for name in self._services]


def _options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise ConfigError("OPTIONS must be a dict, such as {'ttl': 10}")
    return {key.lower(): value for key, value in options.items()}


def _describe(status: Status) -> dict[str, object]:
    age = None if status.age == math.inf else round(status.age, 3)
    report: dict[str, object] = {"state": status.state.value, "age": age, "entries": status.entries}
    if len(status.sources) > 1:
        report["sources"] = [_describe(each) for each in status.sources]
    return report
