"""The pool of HTTP/1.1 connections to one endpoint, which may limit the connections per host.

A Consul agent allows 200 for each client address, for all programs together. When it turns a new
connection away while older ones are open, the pool is *crowded*: for a while it shares a few
connections and closes the others, which leaves room for the host's other processes.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from discovery.toolkit import Process

from .errors import Aborted, Dropped
from .http1 import Http1Connection, Message, Reply, TooSlow
from .route import Route

MAX_IDLE = 10
MAX_BUSY = 32  # further requests wait for one of these, but not for long
MAX_WHEN_CROWDED = 4
CROWDED_FOR = 30.0  # seconds. By then, the blocking queries of exited processes have ended.


class Crowded(Exception):
    """There is no connection to spare for a request that the server would hold back."""


class Http1Pool:
    def __init__(
        self,
        route: Route,
        max_bytes: int,
        linger: float,
        on_crowded: Callable[[], object] | None = None,
    ) -> None:
        """Create a pool that closes a connection once it has been idle for `linger` seconds.

        `on_crowded` reports that the pool is crowded. Omit it if the server has no connection
        limit.
        """
        self._route = route
        self._max_bytes = max_bytes
        self._linger = linger
        self._on_crowded = on_crowded
        self._process = Process()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._idle: dict[Http1Connection, float] = {}  # when each became idle, oldest first
        # Weak, because an exception from a signal handler can keep one from being given back.
        self._busy: weakref.WeakSet[Http1Connection] = weakref.WeakSet()
        self._held: weakref.WeakSet[Http1Connection] = weakref.WeakSet()
        self._crowded_until = self._reported_until = -math.inf
        self._is_slow = False  # compressing costs the server CPU, so only a slow link asks for it
        self._closed = False

    @property
    def is_crowded(self) -> bool:
        return time.monotonic() < self._crowded_until

    def exchange(self, messages: Sequence[Message], timeout: float) -> list[Reply]:
        replies: list[Reply] = []
        may_retry = True
        while left := messages[len(replies) :]:
            if replies and replies[-1].code == 429:  # the rest would only add to the load
                return replies + [replies[-1]] * len(left)
            connection = self._take(timeout / 2)
            try:
                replies += self._exchange_on(connection, left, timeout, 0.0, may_retry=may_retry)
            except Crowded:
                may_retry = False
            finally:
                self.give_back(connection)
        if self._on_crowded and self.is_crowded and self._reported_until < time.monotonic():
            self._reported_until = self._crowded_until + CROWDED_FOR
            self._on_crowded()  # only now is it clear that the server has not simply stopped
        return replies

    def hold(self) -> Http1Connection:
        """Reserve a connection for a long request, until it is passed to `give_back`."""
        with self._lock:
            self._held.add(connection := self._idle_or_new())
            return connection

    def long_poll(
        self, connection: Http1Connection, message: Message, timeout: float, wait: float
    ) -> Reply | None:
        """Send a request that the server may hold back for `wait` seconds, and return its reply.

        None means that the caller must ask again: on another connection, or without a wait if the
        pool is crowded.
        """
        with contextlib.suppress(Crowded):
            for reply in self._exchange_on(connection, [message], timeout, wait, may_retry=True):
                return reply
        return None

    def give_back(self, connection: Http1Connection) -> None:
        now = time.monotonic()
        with self._lock:
            self._busy.discard(connection)
            self._held.discard(connection)
            self._idle[connection] = now
            room = MAX_WHEN_CROWDED - len(self._busy) if self.is_crowded else MAX_IDLE
            for each, since in list(self._idle.items()):
                is_old = now - since > self._linger or each.route is not self._route
                if not each.is_open or is_old or len(self._idle) > room:
                    del self._idle[each]
                    each.close()
            self._changed.notify()

    def reroute(self, route: Route) -> None:
        """Dial by this route from now on, and use none of the present connections again."""
        with self._lock:
            self._route = route
            self._close_idle()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in [*self._busy, *self._held]:
                connection.interrupt()
            self._close_idle()
            self._changed.notify_all()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()

    def _take(self, patience: float) -> Http1Connection:
        with self._lock:
            self._changed.wait_for(self._has_room, patience)
            self._busy.add(connection := self._idle_or_new())
            return connection

    def _has_room(self) -> bool:
        if self._closed or self._idle:
            return True
        return not (self._busy or self._held) if self.is_crowded else len(self._busy) < MAX_BUSY

    def _idle_or_new(self) -> Http1Connection:
        if self._closed or self._process.inherited:
            raise Aborted
        while self._idle:
            connection = self._idle.popitem()[0]
            connection.close_if_hung_up()
            if connection.is_open:
                return connection
        return Http1Connection(self._route, self._max_bytes)

    def _exchange_on(
        self,
        connection: Http1Connection,
        messages: Sequence[Message],
        timeout: float,
        wait: float,
        *,
        may_retry: bool,
    ) -> list[Reply]:
        """Send the messages, and return the replies to the first few, or possibly to none."""
        try:
            replies = connection.exchange(messages, timeout, wait, compress=self._is_slow)
        except TooSlow:
            self._is_slow = True
            return []
        except Dropped:
            # It may also have been dropped after the server had acted on the requests.
            is_repeatable = all(each.is_repeatable for each in messages)
            if may_retry and self._was_turned_away(connection) and is_repeatable:
                raise Crowded from None
            raise
        # Consul 1.9 and later turn a connection away with this status.
        if may_retry and replies[0].code == 429 and self._was_turned_away(connection):
            raise Crowded
        return replies

    def _was_turned_away(self, connection: Http1Connection) -> bool:
        """Whether the server seems to be at its connection limit. If so, mark the pool crowded."""
        with self._lock:
            others = (*self._idle, *self._busy, *self._held)
            if self._on_crowded and connection.is_new and any(each.is_open for each in others):
                self._crowded_until = time.monotonic() + CROWDED_FOR
                return True
            return False
