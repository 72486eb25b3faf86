"""A stream for registries that have no events."""

import math
import threading
import weakref
from collections.abc import Iterator

from .._model import Batch, HistoryGone, Target
from .._threads import PerProcess, now
from ._connection import Connection, Stream


class _SharedProbe:
    """The latest probe of a connection that `has_one_revision`, shared by its streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked_at, self._revision = -math.inf, 0

    def since(self, moment: float, connection: Connection, target: Target) -> int:
        with self._lock:
            if self._asked_at < moment:
                asked = now()
                self._revision, self._asked_at = connection.probe(target), asked
            return self._revision


# The keys are `id(connection)`. A connection's streams keep both it and its probe alive.
_probes: "PerProcess[weakref.WeakValueDictionary[int, _SharedProbe]]" = PerProcess(
    lambda parent: weakref.WeakValueDictionary()
)


class PollingStream(Stream):
    """Reads the target every `interval` seconds, and yields it whenever the revision has risen.

    If the connection `has_one_revision`, its streams share one `probe`, and read only when the
    revision that it returns has changed.
    """

    def __init__(
        self, connection: Connection, target: Target, revision: int, interval: float
    ) -> None:
        self._connection = connection
        self._target = target
        self._revision = revision
        self._interval = interval
        self._probe = _probes.get().setdefault(id(connection), _SharedProbe())
        self._closed = threading.Event()

    def __iter__(self) -> Iterator[Batch]:
        while not self._closed.wait(self._interval):
            if self._is_unchanged():
                continue
            batch = self._connection.read(self._target)
            if batch.revision < self._revision:
                raise HistoryGone(
                    f"the registry went back from revision {self._revision} to {batch.revision}:"
                    " it was wiped or restored. Reading it again."
                )
            if batch.revision > self._revision:
                self._revision = batch.revision
                yield batch

    def close(self) -> None:
        self._closed.set()

    def _is_unchanged(self) -> bool:
        if not self._connection.has_one_revision:
            return False
        recently = now() - self._interval / 2
        return self._probe.since(recently, self._connection, self._target) == self._revision
