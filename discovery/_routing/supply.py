"""What a balancer needs: a snapshot and a status, wherever they come from."""

import abc
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from .._model import Instance, Service, Snapshot, Status
from .._threads import PerProcess
from .budget import RetryBudget
from .outage import Outage
from .rules import Rules


@attrs.frozen(kw_only=True)
class TrafficCounts:
    """What all of a service's balancers have seen in this process. A retry is a request too."""

    requests: int = 0
    failures: int = 0
    retries: int = 0
    ejections: int = 0
    retries_refused: int = 0
    """By the retry budget."""
    avoided: Mapping[str, int] = attrs.field(factory=dict, eq=False)
    """How many instances are "ejected", "failing", "slow" and "hung" right now."""


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(attrs.fields_dict(TrafficCounts).keys() - {"avoided"}, 0)

    def add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def read(self) -> dict[str, int]:
        with self._lock:
            return self._counts.copy()


class Latest(Protocol):
    """Plain attributes, by which `select()` sees that nothing has changed without making a call."""

    snapshot: Snapshot[Instance] | None
    closed: bool


class Supply(abc.ABC):
    """One service's instances, and what all of its balancers share."""

    def __init__(self, target: Service) -> None:
        self.target = target
        self.has_fallback = False
        """It is up to date once `latest` has been called."""
        self.counters: PerProcess[Counters] = PerProcess(lambda parent: Counters())
        self.budget: PerProcess[RetryBudget] = PerProcess(lambda parent: RetryBudget(target))
        self.traffics: weakref.WeakKeyDictionary[PerProcess[Any], None]
        self.traffics = weakref.WeakKeyDictionary()
        """Each balancer's `Traffic`."""

    def all_traffics(self) -> list[PerProcess[Any]]:
        """Unlike a loop over the table, this is safe while another thread makes a balancer."""
        return [each for reference in self.traffics.keyrefs() if (each := reference())]

    @property
    @abc.abstractmethod
    def status(self) -> Status: ...

    @abc.abstractmethod
    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        """As `Watcher.snapshot`. If instances are about to register, it may wait `wait_until`."""

    def reserve(self) -> Snapshot[Instance]:
        """If it `has_fallback`: the instances that only that lists."""
        raise NotImplementedError

    def require_age(self, max_age: float, *, of_fallback: bool) -> None:
        """If it `has_fallback`, `snapshot` leaves it to this to raise `StaleSnapshot`."""
        raise NotImplementedError

    @abc.abstractmethod
    def latest(self) -> Latest | None:
        """It is good for this process. None, if `snapshot` has to be asked again."""

    @abc.abstractmethod
    def await_first_sync(self, deadline: float) -> None:
        """Raise `NotReady` at the deadline, if `snapshot` would wait for longer."""

    @abc.abstractmethod
    def stand_ins(self, rules: Rules) -> Outage | None:
        """The earlier instances that may be used while none is left that the rules allow."""

    @abc.abstractmethod
    def remember_for(self, seconds: float) -> None:
        """Have the instances that leave at hand for `keep_last`."""
