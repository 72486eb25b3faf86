"""What a service's balancers have in common."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from .._config import Settings
from .._model import Instance, Service
from .._threads import PerProcess
from .._watch import Watch
from .outage import OutageMemory


@attrs.frozen(kw_only=True)
class TrafficCounts:
    """What all of a service's balancers have seen in this process. A retry is a request too."""

    requests: int = 0
    failures: int = 0
    retries: int = 0
    ejections: int = 0


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(attrs.fields_dict(TrafficCounts), 0)

    def add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def read(self) -> TrafficCounts:
        with self._lock:
            return TrafficCounts(**self._counts)


class ServiceState(OutageMemory):
    """What all balancers of one service share: its watch, its counters and its last outage."""

    def __init__(
        self,
        target: Service,
        settings: Settings,
        watch: Callable[[], Watch[Instance]],
        started: Callable[[], Watch[Instance]],
    ) -> None:
        super().__init__(settings, watch)
        self.target = target
        self.started = started
        """Returns the service's watch, after starting it if necessary."""
        self.counters: PerProcess[Counters] = PerProcess(lambda parent: Counters())
        self.learnt: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
        """State that is reset on a move to another registry, such as each balancer's ejections."""

    @property
    def ready_timeout(self) -> float:
        return self._settings.ready_timeout

    def moved(self, settings: Settings) -> None:
        super().moved(settings)
        for each in [self.counters, *self.learnt]:
            each.renew()
