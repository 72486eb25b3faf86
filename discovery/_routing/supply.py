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
    """The totals of all of a service's balancers in this process. `requests` includes retries."""

    requests: int = 0
    failures: int = 0
    retries: int = 0
    ejections: int = 0
    retries_refused: int = 0
    """How many retries the retry budget has refused."""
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
    """A watch's state as plain attributes, so that `select()` can check it without a call."""

    snapshot: Snapshot[Instance] | None
    closed: bool


class Supply(abc.ABC):
    """One service's instances, and what all of its balancers share."""

    def __init__(self, target: Service) -> None:
        self.target = target
        self.has_fallback = False
        """Whether there is a fallback registry. It is valid once `latest` has been called."""
        self.counters: PerProcess[Counters] = PerProcess(lambda parent: Counters())
        self.budget: PerProcess[RetryBudget] = PerProcess(lambda parent: RetryBudget(target))
        self.traffics: weakref.WeakKeyDictionary[PerProcess[Any], None]
        self.traffics = weakref.WeakKeyDictionary()
        """Each balancer's `Traffic`."""

    def all_traffics(self) -> list[PerProcess[Any]]:
        """Return the keys of `traffics`. This is safe while another thread makes a balancer."""
        return [each for reference in self.traffics.keyrefs() if (each := reference())]

    @property
    @abc.abstractmethod
    def status(self) -> Status: ...

    @abc.abstractmethod
    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        """Like `Watcher.snapshot`, but may wait until `wait_until` for instances to register."""

    def reserve(self) -> Snapshot[Instance]:
        """Return the instances that only the fallback lists. Called only if `has_fallback`."""
        raise NotImplementedError

    def require_age(self, max_age: float, *, of_fallback: bool) -> None:
        """Raise `StaleSnapshot` if a tier is too old. With a fallback, `snapshot` doesn't check."""
        raise NotImplementedError

    @abc.abstractmethod
    def latest(self) -> Latest | None:
        """Return a `Latest` that this process may keep, or None if it must ask `snapshot` again."""

    @abc.abstractmethod
    def await_first_sync(self, deadline: float) -> None:
        """Wait for the first sync, and raise `NotReady` at a deadline earlier than `snapshot`'s."""

    @abc.abstractmethod
    def stand_ins(self, rules: Rules) -> Outage | None:
        """Return earlier instances to use while the rules allow none of the listed ones."""

    @abc.abstractmethod
    def remember_for(self, seconds: float) -> None:
        """Remember the instances that leave for at least this long, for `keep_last`."""
