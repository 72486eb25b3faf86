"""Which HTTP/2 connection carries an exchange."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from discovery import DiscoveryError
from discovery.toolkit import Process

from .errors import Aborted
from .frames import Headers
from .http2 import MAX_EXCHANGES, Exchange, Http2Connection
from .route import Route


class Http2Pool:
    """Runs exchanges on a shared connection, and opens another if that is full or retired."""

    def __init__(self, route: Route, process: Process) -> None:
        self.route = route
        self._process = process
        self._lock = threading.RLock()
        self._connections: list[Http2Connection] = []
        self._closed = False

    def start(self, headers: Headers, body: bytes, *, stays_open: bool) -> Exchange:
        """Start an exchange. With `stays_open`, the server is not told that the request is over."""
        if self._process.inherited:
            raise Aborted
        with self._lock:
            for connection in self._candidates():
                exchange = Exchange(connection, headers, body, stays_open=stays_open)
                if connection.start(exchange):
                    break
            for each in self._connections[2:]:  # a second connection may stay idle, to save a dial
                if not each.load:
                    each.close()
            self._connections = [
                each for each in self._connections if each.load or not each.is_retired
            ]
            return exchange

    def close(self) -> None:
        if not self._process.inherited:
            with self._lock:
                self._closed = True
                for connection in self._connections:
                    connection.close()

    def _candidates(self) -> Iterator[Http2Connection]:
        yield from self._connections
        if self._closed:
            raise Aborted
        capacity = self._connections[-1].capacity if self._connections else MAX_EXCHANGES
        self._connections.append(Http2Connection(self.route, max(1, capacity)))
        yield self._connections[-1]


class Http2Pools:
    """Keeps the main thread's connections apart from those that all other threads share.

    A signal handler runs on the main thread, between any two steps. It may raise, take long or make
    a call of its own, and none of that may leave a watch's connection half written or unread.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._process = Process()
        self._shared = Http2Pool(route, self._process)
        self._spare: list[Http2Pool] = []
        # Weak, because an exception from a signal handler can keep one from being given back.
        self._all = weakref.WeakSet([self._shared])
        self._closed = False

    @contextlib.contextmanager
    def for_this_thread(self) -> Iterator[Http2Pool]:
        if threading.get_ident() != threading.main_thread().ident:
            yield self._shared
            return
        pool = self._spare.pop() if self._spare else self._new_pool()
        try:
            yield pool
        except (DiscoveryError, GeneratorExit):
            self._spare.append(pool)
            raise
        except BaseException:
            pool.close()
            raise
        self._spare.append(pool)

    def close(self) -> None:
        self._closed = True
        for pool in self._all.copy():
            pool.close()

    def _new_pool(self) -> Http2Pool:
        self._all.add(pool := Http2Pool(self._route, self._process))
        if self._closed:
            pool.close()
        return pool
