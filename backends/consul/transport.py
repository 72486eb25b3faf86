"""HTTP to one agent, with a deadline on the whole exchange, that another thread can interrupt.

py-consul's own transport cannot be interrupted, hides headers and obeys $HTTP_PROXY. Closing a
socket does not wake a thread that is reading from it; only `shutdown` does.
"""

import contextlib
import math
import selectors
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from discovery.backend import Endpoint
from discovery.toolkit import Process, at_fork

from .wire import Message, Reply, ReplyReader, TooSlow, encode

MAX_IDLE = 10  # an agent allows 200 connections per client address, for all processes together
IN_FLIGHT = 128  # requests; with too many, both sides would block in sending


class HttpConnection:
    """One keep-alive connection, for one thread at a time."""

    def __init__(self, pool: "ConnectionPool") -> None:
        self._endpoint = pool.endpoint
        self._tls = pool.tls
        self._server_name = pool.server_name or pool.endpoint.host
        self._pool = pool
        self._reader: ReplyReader | None = None
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._interrupted = False
        self._process = Process()
        _connections.add(self)

    @property
    def is_receiving(self) -> bool:
        """Whether the reply to the latest request has begun to arrive."""
        return self._reader is not None and self._reader.has_begun

    def close_if_hung_up(self) -> None:
        """Close a socket that the other side has closed, so that the next request dials again."""
        if self._socket is not None and not self._process.inherited and _has_hung_up(self._socket):
            self.close()

    def exchange(self, messages: Sequence[Message], timeout: float, wait: float) -> list[Reply]:
        """Send the requests at once, and then read their replies, which takes one round trip.

        Each must be safe to repeat. If the other side closes the connection after some replies,
        as a proxy may, the rest are sent again on a new one.
        """
        replies: list[Reply] = []
        try:
            if self._process.inherited:
                raise ConnectionAbortedError("the connection belongs to the parent process")
            while (done := len(replies)) < len(messages):
                if replies and replies[-1].code == 429:  # the rest would only add to the load
                    return replies + [replies[-1]] * (len(messages) - done)
                try:
                    self._pipeline(messages[done : done + IN_FLIGHT], replies, timeout, wait)
                except TooSlow:
                    self._pool.is_slow = True
                    self.close()
                except ConnectionError:
                    if len(replies) == done:
                        raise
                    self.close()
            return replies
        except BaseException:
            self.close()
            raise

    def _pipeline(
        self, messages: Sequence[Message], replies: list[Reply], timeout: float, wait: float
    ) -> None:
        self._reader = None
        compress = self._pool.is_slow
        sock = self._socket or self._dial(timeout)
        sock.settimeout(timeout)
        host = "localhost" if self._endpoint.transport == "unix" else self._endpoint.host
        # Compressing costs the server CPU, so it is asked for only on a link that has been slow.
        asked = (
            each._replace(headers={**each.headers, "Accept-Encoding": "gzip"})
            if compress and each.may_be_long
            else each
            for each in messages
        )
        sock.sendall(b"".join(encode(each, host, self._endpoint.port or 80) for each in asked))
        reader = self._reader = ReplyReader(sock, timeout, self._pool.max_bytes)
        for message in messages:
            patience = timeout / 2 if message.may_be_long and not compress else math.inf
            replies.append(reader.read(message.method, wait, patience))
            if reader.will_close:
                self.close()
                return

    def interrupt(self) -> None:
        """Fail the request that is under way, and every later one."""
        with self._lock:
            self._interrupted = True
            if self._socket is not None and not self._process.inherited:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._set_socket(None)

    def close_inherited(self) -> None:
        """Close a forked child's descriptor. A shutdown would end the parent's connection too."""
        if self._socket is not None:
            self._socket.close()

    def _set_socket(self, sock: socket.socket | None) -> None:
        with self._lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = sock
            if sock is not None and self._interrupted:
                raise ConnectionAbortedError("the connection was closed")

    def _dial(self, timeout: float) -> socket.socket:
        host, port = self._endpoint.host, self._endpoint.port
        addresses: list[tuple[int, Any]]
        if self._endpoint.transport == "unix":
            addresses = [(socket.AF_UNIX, host)]
        else:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses = [(family, address) for family, *_, address in found]
        for tried, (family, address) in enumerate(addresses, 1):
            self._set_socket(sock := socket.socket(family, socket.SOCK_STREAM))
            sock.settimeout(timeout / len(addresses))
            try:
                sock.connect(address)
                break
            except OSError:
                if tried == len(addresses):
                    raise
        if self._endpoint.transport != "unix":
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is None:
            return sock
        secure = self._tls.wrap_socket(
            sock, server_hostname=self._server_name, do_handshake_on_connect=False
        )
        self._set_socket(secure)
        secure.settimeout(timeout)
        secure.do_handshake()
        return secure


def _close_inherited() -> None:
    """Under gevent a reader lives on in a forked child, and would take the parent's reply."""
    for connection in list(_connections):
        connection.close_inherited()


_connections: "weakref.WeakSet[HttpConnection]" = weakref.WeakSet()
at_fork(after_in_child=_close_inherited)


def _has_hung_up(sock: socket.socket) -> bool:
    """An idle connection becomes readable only when the other side has closed it."""
    # Unlike the default selector, these need no descriptor of their own.
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(0))


class ConnectionPool:
    """The connections to one agent."""

    def __init__(
        self,
        endpoint: Endpoint,
        tls: ssl.SSLContext | None,
        server_name: str | None,
        max_bytes: int,
        linger: float,
    ) -> None:
        """A connection that has been idle for `linger` seconds is closed."""
        self.is_slow = False
        self._linger = linger
        self.endpoint = endpoint
        self.tls = tls
        self.server_name = server_name
        self.max_bytes = max_bytes
        self._lock = threading.RLock()
        self._idle: dict[HttpConnection, float] = {}  # since when, the oldest first
        self._busy: set[HttpConnection] = set()
        self._closed = False

    def take(self) -> HttpConnection:
        with self._lock:
            connection = self._idle.popitem()[0] if self._idle else HttpConnection(self)
            self._busy.add(connection)
            if self._closed:
                connection.interrupt()
        connection.close_if_hung_up()
        return connection

    def give_back(self, connection: HttpConnection, *, reusable: bool = True) -> None:
        now = time.monotonic()
        with self._lock:
            self._busy.discard(connection)
            spare = [each for each, since in self._idle.items() if now - since > self._linger]
            for each in spare:
                del self._idle[each]
            if reusable and not self._closed and len(self._idle) < MAX_IDLE:
                self._idle[connection] = now
            else:
                spare.append(connection)
        for each in spare:
            each.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, busy, self._idle = self._idle, list(self._busy), {}
        for connection in idle:
            connection.close()
        for connection in busy:
            connection.interrupt()
