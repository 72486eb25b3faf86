"""Failover: which endpoint the next request goes to."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from .._config import Endpoint
from .._model import Closed, DiscoveryError, Overloaded, Unavailable, client_closed
from .._threads import Process
from ..backend import Backend, Connection

T = TypeVar("T")

Admission = Callable[["Link", float], None]
"""A check that gets a new link and a timeout, and raises `Unavailable` if it must not be used."""


class Link:
    """A connection, and the endpoint that it leads to."""

    def __init__(self, endpoint: Endpoint, connection: Connection) -> None:
        self.endpoint = endpoint
        self.connection = connection
        self._admitting = threading.RLock()
        self._admitted = False
        self._refusal: str | None = None

    def admit(self, admission: Admission, timeout: float) -> None:
        """Run the admission check once. Threads that arrive meanwhile share its outcome."""
        with self._admitting:
            if self._refusal:
                raise Unavailable(self._refusal)
            if not self._admitted:
                try:
                    admission(self, timeout)
                except Unavailable as error:
                    self._refusal = str(error)
                    raise
                self._admitted = True


class Failover:
    """Hands out a shared connection to the current endpoint, and moves on when it fails.

    A connection that failed is never handed out again, even if there is just one endpoint,
    because its packets may be getting dropped. It closes when its last user is done, so one
    watch's error does not cut off the others.
    """

    def __init__(
        self,
        backend: Backend,
        admission: Admission = lambda link, timeout: None,
        on_move: Callable[[], None] = lambda: None,
    ) -> None:
        self.endpoints = backend.endpoints
        self.closed = False
        self._backend = backend
        self._admission = admission
        self._on_move = on_move
        self._lock = threading.RLock()
        self._index = 0
        self._has_returned = False
        self._current: Link | None = None
        self._users: dict[Link, int] = {}  # how many users each open link has
        self._process = Process()

    def __len__(self) -> int:
        return len(self.endpoints)

    @property
    def preferred(self) -> tuple[Endpoint, ...]:
        """The endpoints that the URL names before the current one."""
        return self.endpoints[: self._index]

    @contextlib.contextmanager
    def use(self, timeout: float | None = None) -> Iterator[Link]:
        """Lend the shared link. If the block raises `Unavailable`, move to the next endpoint.

        `timeout` replaces `settings.timeout` for the admission check of a new link.
        """
        link = self._acquire()
        try:
            link.admit(self._admission, timeout or self._backend.settings.timeout)
            yield link
        except Exception as error:
            # Keep the connection to an overloaded endpoint if there is no other. It may be at its
            # connection limit, and would then refuse a new one.
            stay = isinstance(error, Overloaded) and len(self) == 1
            # An unexpected exception may have left the connection in any state.
            is_suspect = isinstance(error, Unavailable) or not isinstance(error, DiscoveryError)
            if is_suspect and not stay:
                self.move_on(link)
            raise
        finally:
            self._release(link)

    def ask(
        self, request: Callable[[Connection], T], give_up: Callable[[], object] = lambda: False
    ) -> T:
        """Make the request on each endpoint in turn until one answers, or `give_up()` is true.

        Only `Unavailable` leads to a retry. Other exceptions may come from a signal handler.
        """
        for _ in range(len(self) - 1):
            try:
                with self.use() as link:
                    return request(link.connection)
            except Unavailable:
                if give_up():
                    raise
        with self.use() as link:
            return request(link.connection)

    @contextlib.contextmanager
    def direct(self, endpoint: Endpoint) -> Iterator[Link]:
        """A separate link to a given endpoint, which need not be the current one."""
        with self._lock:
            link = self._connect(endpoint)
            self._users[link] += 1
        try:
            link.admit(self._admission, self._backend.settings.timeout)
            yield link
        finally:
            self._release(link)

    def move_on(self, link: Link) -> None:
        """Leave the endpoint of a link that is in use, unless someone else has left it already."""
        with self._lock:
            if link is not self._current:
                return
            self._current, self._has_returned = None, False
            self._index = (self._index + 1) % len(self)
        self._on_move()

    def return_to(self, link: Link) -> None:
        """Make a direct link the shared one, if its endpoint is preferred to the current one."""
        with self._lock:
            if self.closed or link.endpoint not in self.preferred:
                return
            self._has_returned, self._index = True, self.endpoints.index(link.endpoint)
            old = self._swap(link)
        self._release(old)

    def hang_up(self) -> None:
        """Close the shared link once nobody uses it. The next user starts at the first endpoint."""
        with self._lock:
            self._has_returned, self._index = False, 0
            old = self._swap(None)
        self._release(old)

    def has_better_than(self, link: Link) -> bool:
        """Whether the failover is back at an earlier endpoint, so `link`'s user should move too."""
        return self._has_returned and self.endpoints.index(link.endpoint) > self._index

    def close(self) -> None:
        """Interrupt every request that is under way, and refuse new ones."""
        with self._lock:
            self.closed, self._current = True, None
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
        if self.closed:
            raise client_closed()
        link = Link(endpoint, self._backend.connect(endpoint))
        self._users[link] = 0
        return link

    def _swap(self, link: Link | None) -> Link | None:
        """Replace the shared link. The caller must release the old one, which is returned."""
        old, self._current = self._current, link
        if old is not None:
            self._users[old] += 1
        return old

    def _release(self, link: Link | None) -> None:
        with self._lock:
            if link is None or link not in self._users:  # `close` has closed it
                return
            self._users[link] -= 1
            if self._users[link] or link is self._current:
                return
            del self._users[link]
        link.connection.close()
