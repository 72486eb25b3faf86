"""Following a service, a prefix or a lock's key by blocking queries."""

import math
import threading
import time
from collections.abc import Iterator

from discovery.backend import Batch, Stream

from .locks import KeyQuery
from .queries import Query
from .transport import HttpConnection

MAX_WAIT = 25.0  # with Consul's jitter, under the 30 s after which some 1.22 agents hang up
JITTER = 17 / 16  # Consul adds up to a sixteenth to each wait


class BlockingQueries(Stream):
    """Its last query is timed to end when an audit is due.

    A query that is closed early would hold one of the agent's connection slots until its wait ends.
    """

    def __init__(self, query: Query | KeyQuery, index: int) -> None:
        self._query = query
        self._index = index
        self._ends_at, self._margin = math.inf, 0.0
        self._connection: HttpConnection | None = None
        self._lock = threading.RLock()
        self._closed = False

    def end_within(self, seconds: float) -> bool:
        self._ends_at = time.monotonic() + seconds
        self._margin = max(0.0, seconds * (JITTER - 1))
        return True

    def is_receiving(self) -> bool:
        connection = self._connection
        return connection is not None and connection.is_receiving

    def __iter__(self) -> Iterator[Batch]:
        query, api = self._query, self._query.api
        connection = self._connection = api.pool.take()
        idle = True
        try:
            while not self._closed and (left := self._ends_at - time.monotonic()) > self._margin:
                wait = max(0.001, min(MAX_WAIT, left / JITTER))
                request = query.full(("index", self._index), ("wait", f"{wait:.3f}s"))
                idle = False
                (reply,) = api.send_all([request], connection, wait * JITTER)
                idle = True
                batch = query.batch(reply, consistent=False)
                del reply  # it is larger than the snapshot, and the next one may be long in coming
                self._index = batch.revision
                yield batch
        finally:
            # Once it is taken from here, `close` cannot interrupt the connection's next user.
            with self._lock:
                self._connection = None
            api.pool.give_back(connection, reusable=idle and not self._closed)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.interrupt()
