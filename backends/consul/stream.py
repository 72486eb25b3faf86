"""Following a service, a prefix or a lock's key by blocking queries."""

import math
import threading
import time
from collections.abc import Iterator

from discovery.backend import Batch, Stream

from ..transport.http1 import Http1Connection
from .locks import KeyQuery
from .queries import Query

MIN_WAIT = 0.1
MAX_WAIT = 25.0  # even with jitter, this is under the 30 s after which some 1.22 agents hang up
JITTER = 17 / 16  # Consul adds up to a sixteenth to each wait
WAIT_PER_AGE = 4
PAUSE_PER_READ = 10  # pause for this many times a read's duration, to keep the agent's load low


class BlockingQueries(Stream):
    """A stream that sends one blocking query after another.

    A query that is closed early holds one of the agent's connection slots until its wait ends. So
    the last query is timed to end when an audit is due, and a new watch, which may be closed soon,
    starts with short waits. While the agent has no slot to spare, the target is polled.
    """

    def __init__(self, query: Query | KeyQuery, index: int, poll_interval: float) -> None:
        self._query = query
        self._api = query.api
        self._index = index
        self._poll_interval = poll_interval
        self._ends_at, self._margin = math.inf, 0.0
        self._connection: Http1Connection | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closed = False

    def end_within(self, seconds: float) -> bool:
        self._ends_at = time.monotonic() + seconds
        self._margin = max(0.0, seconds * (JITTER - 1))
        return True

    def is_receiving(self) -> bool:
        connection = self._connection
        return connection is not None and connection.is_receiving

    def __iter__(self) -> Iterator[Batch]:
        try:
            while not self._closed and (left := self._ends_at - time.monotonic()) > self._margin:
                if self._api.pool.is_crowded:
                    yield from self._poll(left)
                elif batch := self._block(left):
                    self._index = batch.revision
                    yield batch
        finally:
            self._let_go()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
            if self._connection is not None:
                self._query.young_at = time.monotonic()  # the next watch may get the same query
                self._connection.interrupt()

    def _block(self, left: float) -> Batch | None:
        with self._lock:
            if self._closed:
                return None
            connection = self._connection = self._connection or self._api.hold()
        age = time.monotonic() - self._query.young_at
        wait = max(0.001, min(MAX_WAIT, left / JITTER, max(MIN_WAIT, WAIT_PER_AGE * age)))
        request = self._query.full(("index", self._index), ("wait", f"{wait:.3f}s"))
        reply = self._api.long_poll(connection, request, wait * JITTER)
        if not connection.is_open:
            self._let_go()
        return reply and self._query.batch(reply, consistent=False)

    def _poll(self, left: float) -> Iterator[Batch]:
        self._let_go()
        asked = self._query.young_at = time.monotonic()  # the agent may still be full afterwards
        batch = self._query.batch(self._api.send_all([self._query.full()])[0], consistent=False)
        pause = max(self._poll_interval, PAUSE_PER_READ * (time.monotonic() - asked))
        if batch.revision != self._index:
            self._index = batch.revision
            yield batch
        with self._lock:
            self._changed.wait_for(lambda: self._closed, min(pause, left))

    def _let_go(self) -> None:
        # Clear the attribute first, so that `close` cannot interrupt the connection's next user.
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            self._api.pool.give_back(connection)
