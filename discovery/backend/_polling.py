"""A stream for registries that have no events."""

import threading
from collections.abc import Iterator

from .._model import Batch, HistoryGone, Target
from ._connection import Connection, Stream


class PollingStream(Stream):
    """Reads the target every `interval` seconds, and yields it whenever the revision has risen."""

    def __init__(
        self, connection: Connection, target: Target, revision: int, interval: float
    ) -> None:
        self._connection = connection
        self._target = target
        self._revision = revision
        self._interval = interval
        self._closed = threading.Event()

    def __iter__(self) -> Iterator[Batch]:
        while not self._closed.wait(self._interval):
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
