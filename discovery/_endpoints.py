"""Failover: which endpoint the next request goes to."""

import contextlib
import threading
from collections.abc import Iterator

import attrs

from ._errors import Closed, DiscoveryError, Overloaded, Unavailable
from ._process import current_pid
from ._url import Endpoint
from .backend import Backend, Connection


@attrs.define(eq=False)
class Link:
    endpoint: Endpoint
    connection: Connection
    users: int = 0


class Endpoints:
    """Hands out a shared connection to the current endpoint, and moves on when it fails.

    The connection that failed is never handed out again, even if there is just one endpoint:
    its socket may lead into a black hole. It closes when its last user is done, so one watch's
    trouble does not cut off the others.
    """

    def __init__(self, backend: Backend) -> None:
        self.all = backend.endpoints
        self._backend = backend
        self._lock = threading.RLock()
        self._index = 0
        self._current: Link | None = None
        self._open: set[Link] = set()
        self._closed = False
        self._pid = current_pid()

    def __len__(self) -> int:
        return len(self.all)

    @contextlib.contextmanager
    def use(self) -> Iterator[Link]:
        link = self._acquire()
        try:
            yield link
        except Exception as error:
            # An only endpoint that is at its connection limit would not let us back in.
            stay = isinstance(error, Overloaded) and len(self) == 1
            if not stay and (
                isinstance(error, Unavailable) or not isinstance(error, DiscoveryError)
            ):
                self.move_on(link)
            raise
        finally:
            self._release(link)

    @contextlib.contextmanager
    def visit(self, endpoint: Endpoint) -> Iterator[Link]:
        """A connection of its own to one endpoint, whichever is current."""
        with self._lock:
            link = self._connect(endpoint)
            link.users += 1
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
            links, self._open = self._open, set()
        for link in links:
            link.connection.close()

    def _acquire(self) -> Link:
        if current_pid() != self._pid:  # under gevent, a thread lives on in a forked child
            raise Closed("the connection belongs to the parent process")
        with self._lock:
            if self._current is None:
                self._current = self._connect(self.all[self._index])
            self._current.users += 1
            return self._current

    def _connect(self, endpoint: Endpoint) -> Link:
        if self._closed:
            raise Closed("the client is closed: make a new one")
        link = Link(endpoint, self._backend.connect(endpoint))
        self._open.add(link)
        return link

    def _release(self, link: Link) -> None:
        with self._lock:
            link.users -= 1
            if link.users or link is self._current or link not in self._open:
                return
            self._open.remove(link)
        link.connection.close()
