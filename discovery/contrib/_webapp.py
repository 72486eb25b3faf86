"""What the Django app and the Flask extension have in common."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from discovery import Client, ConfigError, State
from discovery.toolkit import parse_seconds


class WebApp:
    """A web app's client, from its settings. Making one starts nothing."""

    def __init__(self, url: Any, options: Any, services: Any, max_age: Any) -> None:
        if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
            raise ConfigError("OPTIONS must be a dict, such as {'ttl': 10}")
        if isinstance(services, str):  # as from an environment variable
            services = [name.strip() for name in services.split(",") if name.strip()]
        if not isinstance(services, Iterable):
            raise ConfigError(f"SERVICES must be a list of names, not {services!r}")
        self.max_age = math.inf if max_age is None else parse_seconds("HEALTH_MAX_AGE", max_age)
        self.client = Client(url or None, **{key.lower(): value for key, value in options.items()})
        for name in services:
            self.client.watch_service(name)

    def health(self) -> tuple[dict[str, object], int]:
        """A report, and its HTTP status. It names no server, since anyone may be able to ask.

        Being stale is no failure by default. If it were, an outage of the registry would take
        every instance out of its load balancer at once.
        """
        statuses = {str(target): watcher.status for target, watcher in self.client.watchers.items()}
        failing = any(s.state is State.STARTING or s.age > self.max_age for s in statuses.values())
        stale = any(status.state is State.STALE for status in statuses.values())
        report: dict[str, object] = {
            "status": "failing" if failing else "stale" if stale else "ok",
            "session": self.client.session.status.state.value,
            "watches": {
                subject: {
                    "state": status.state.value,
                    "age": None if status.age == math.inf else round(status.age, 3),
                    "entries": status.entries,
                }
                for subject, status in statuses.items()
            },
        }
        return report, 503 if failing else 200
