"""Failover: which endpoint the next request goes to."""

import contextlib
import threading
from collections.abc import Iterator

import attrs

from .._model import Closed, DiscoveryError, Endpoint, Overloaded, Unavailable
from .._threads import Process
from ..backend import Backend, Connection


@attrs.frozen(eq=False)
class Link:
    """A connection, and the endpoint that it leads to."""

    endpoint: Endpoint
    connection: Connection


class Failover:
    """Hands out a shared connection to the current endpoint, and moves on when it fails.

    A connection that failed is never handed out again, even if there is just one endpoint,
    because its packets may be getting dropped. It closes when its last user is done, so one
    watch's error does not cut off the others.
    """

    def __init__(self, backend: Backend) -> None:
        self.endpoints = backend.endpoints
        self._backend = backend
        self._lock = threading.RLock()
        self._index = 0
        self._current: Link | None = None
        self._users: dict[Link, int] = {}  # of each open link
        self._closed = False
        self._process = Process()

    def __len__(self) -> int:
        return len(self.endpoints)

    @contextlib.contextmanager
    def use(self) -> Iterator[Link]:
        """The shared link. If the block raises `Unavailable`, the next endpoint becomes current."""
        link = self._acquire()
        try:
            yield link
        except Exception as error:
            # Keep the connection to an overloaded endpoint if there is no other. It may be at its
            # connection limit, and would then refuse a new one.
            stay = isinstance(error, Overloaded) and len(self) == 1
            if not stay and (
                isinstance(error, Unavailable) or not isinstance(error, DiscoveryError)
            ):
                self.move_on(link)
            raise
        finally:
            self._release(link)

    @contextlib.contextmanager
    def direct(self, endpoint: Endpoint) -> Iterator[Link]:
        """A separate link to a given endpoint, which need not be the current one."""
        with self._lock:
            link = self._connect(endpoint)
            self._users[link] += 1
        try:
            yield link
        finally:
            self._release(link)

    def move_on(self, link: Link) -> None:
        """Leave the endpoint of a link that is in use, unless someone else has left it already."""
        with self._lock:
            if link is self._current:
                self._current = None
                self._index = (self._index + 1) % len(self)

    def close(self) -> None:
        """Interrupt every request that is under way, and refuse new ones."""
        with self._lock:
            self._closed, self._current = True, None
            links, self._users = self._users, {}
        for link in links:
            link.connection.close()

    def _acquire(self) -> Link:
        if self._process.inherited:
            raise Closed("the connection belongs to the parent process")
        with self._lock:
            if self._current is None:
                self._current = self._connect(self.endpoints[self._index])
            self._users[self._current] += 1
            return self._current

    def _connect(self, endpoint: Endpoint) -> Link:
        if self._closed:
            raise Closed("the client is closed: make a new one")
        link = Link(endpoint, self._backend.connect(endpoint))
        self._users[link] = 0
        return link

    def _release(self, link: Link) -> None:
        with self._lock:
            if link not in self._users:  # `close` has closed it
                return
            self._users[link] -= 1
            if self._users[link] or link is self._current:
                return
            del self._users[link]
        link.connection.close()
