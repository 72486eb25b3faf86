"""What a balancer needs: a snapshot and a status, wherever they come from."""

import abc
import threading
import weakref
from typing import Any, Protocol

import attrs

from .._model import Instance, Service, Snapshot, Status
from .._threads import PerProcess
from .outage import Outage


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


class Latest(Protocol):
    """Plain attributes, by which `select()` sees that nothing has changed without making a call."""

    snapshot: Snapshot[Instance] | None
    closed: bool


class Supply(abc.ABC):
    """One service's instances, and what all of its balancers share."""

    began_in_outage = False
    """Whether an empty service may only be waiting for its instances to register again."""

    def __init__(self, target: Service) -> None:
        self.target = target
        self.counters: PerProcess[Counters] = PerProcess(lambda parent: Counters())
        self.learnt: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
        """State that is reset on a move to another registry, such as each balancer's ejections."""

    @property
    @abc.abstractmethod
    def status(self) -> Status: ...

    @abc.abstractmethod
    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        """As `Watcher.snapshot`. `wait_until` limits its wait for an empty service to fill."""

    @abc.abstractmethod
    def latest(self) -> Latest | None:
        """It is good for this process. None, if `snapshot` has to be asked again."""

    @abc.abstractmethod
    def await_first_sync(self, deadline: float) -> None:
        """Raise `NotReady` at the deadline, if `snapshot` would wait for longer."""

    @abc.abstractmethod
    def recall(self) -> Outage | None:
        """The outage whose instances may stand in for those that are missing now."""
