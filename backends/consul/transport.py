"""HTTP to one agent, with a deadline on the whole exchange, that another thread can interrupt.

py-consul's own transport cannot be interrupted, hides headers and obeys $HTTP_PROXY. Closing a
socket does not wake a thread that is reading from it; only `shutdown` does.
"""

import contextlib
import http.client
import io
import selectors
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from discovery.backend import Endpoint, Refused
from discovery.toolkit import Process, at_fork

MAX_IDLE = 2  # an agent allows 200 connections per client address, for all processes together
MAX_REPLY_SECONDS = 60.0


class Reply(NamedTuple):
    code: int
    headers: http.client.HTTPMessage
    body: bytes


class HttpConnection:
    """One keep-alive connection, for one request at a time."""

    def __init__(self, pool: "ConnectionPool") -> None:
        self._endpoint = pool.endpoint
        self._tls = pool.tls
        self._server_name = pool.server_name or pool.endpoint.host
        self._max_bytes = pool.max_bytes
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._interrupted = False
        self._process = Process()
        _connections.add(self)

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: float,
        wait: float = 0.0,
    ) -> Reply:
        """The server may stay silent for `wait` + `timeout` at first, and then for `timeout`."""
        try:
            if self._process.inherited:
                raise ConnectionAbortedError("the connection belongs to the parent process")
            # Only a plain request redials silently. A blocking query must fail, because the
            # watch has to audit after each reconnect.
            if self._socket is not None and not wait and _has_hung_up(self._socket):
                self.close()
            sock = self._socket or self._dial(timeout)
            sock.settimeout(timeout)
            host = "localhost" if self._endpoint.transport == "unix" else self._endpoint.host
            client = http.client.HTTPConnection(host, self._endpoint.port or 80)
            client.sock = _Exchange(sock, timeout, wait)
            client.request(method, url, body, dict(headers))
            with client.getresponse() as response:
                reply = Reply(response.status, response.headers, self._body(response))
                if response.will_close:
                    self.close()
                return reply
        except BaseException:
            self.close()
            raise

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

    def _body(self, response: http.client.HTTPResponse) -> bytes:
        body = io.BytesIO()  # it grows in place and is not copied at the end, as a join would be
        while (response.length or 0) + body.tell() <= self._max_bytes:
            if not body.write(response.read(2**16)):
                break
        if (response.length or 0) + body.tell() > self._max_bytes:
            raise Refused(
                f"the reply of Consul at {self._endpoint} is endless, or over"
                f" max_bytes={self._max_bytes}: check any proxy in between, or raise that"
            )
        if response.length:
            raise http.client.IncompleteRead(b"")
        return body.getvalue()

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


class _Exchange(io.RawIOBase):
    """A stand-in socket for `http.client` that puts a deadline on the whole reply."""

    def __init__(self, sock: socket.socket, timeout: float, wait: float) -> None:
        self.sendall = sock.sendall
        self._socket = sock
        self._timeout = timeout
        self._silence = wait + timeout
        self._deadline = time.monotonic() + wait + min(timeout * 6, max(timeout, MAX_REPLY_SECONDS))

    def makefile(self, mode: str) -> "io.BufferedReader[_Exchange]":
        return io.BufferedReader(self, 65536)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError("the reply does not end")
        self._socket.settimeout(min(self._silence, remaining))
        self._silence = self._timeout
        return self._socket.recv_into(buffer)

    def close(self) -> None:
        """The socket belongs to the connection."""


def _has_hung_up(sock: socket.socket) -> bool:
    """An idle connection becomes readable only when the other side has closed it."""
    with selectors.DefaultSelector() as selector:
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
    ) -> None:
        self.endpoint = endpoint
        self.tls = tls
        self.server_name = server_name
        self.max_bytes = max_bytes
        self._lock = threading.RLock()
        self._idle: list[HttpConnection] = []
        self._busy: set[HttpConnection] = set()
        self._closed = False

    def take(self, *, new: bool = False) -> HttpConnection:
        with self._lock:
            connection = self._idle.pop() if self._idle and not new else HttpConnection(self)
            self._busy.add(connection)
            if self._closed:
                connection.interrupt()
            return connection

    def give_back(self, connection: HttpConnection, *, reusable: bool = True) -> None:
        with self._lock:
            self._busy.discard(connection)
            if reusable and not self._closed and len(self._idle) < MAX_IDLE:
                self._idle.append(connection)
                return
        connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, busy, self._idle = self._idle, list(self._busy), []
        for connection in idle:
            connection.close()
        for connection in busy:
            connection.interrupt()
