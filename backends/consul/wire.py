"""HTTP/1.1 on a socket that is already open, by way of `http.client`, with deadlines."""

import gzip
import http.client
import io
import socket
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_PATIENCE = 60.0
MIN_RATE = 10_000  # bytes per second: a reply that comes more slowly runs out of time


class Message(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    may_be_long: bool = False


class Reply(NamedTuple):
    code: int
    headers: http.client.HTTPMessage
    body: bytes


class TooLong(Exception):
    """The reply is over the limit on its size."""


class TooSlow(Exception):
    """The reply is long and the link is slow, so it should be asked for again, compressed."""


def encode(message: Message, host: str, port: int) -> bytes:
    client, written = http.client.HTTPConnection(host, port), io.BytesIO()
    client.send = written.write  # type: ignore[assignment,method-assign]
    client.request(message.method, message.url, message.body, dict(message.headers))
    return written.getvalue()


class ReplyReader:
    """Reads replies one after another. Each must make progress, but may take long if it does."""

    def __init__(self, sock: socket.socket, timeout: float, max_bytes: int) -> None:
        self.will_close = False
        self._raw = _Deadlined(sock, timeout)
        self._file = _KeptOpen(self._raw, 65536)
        self._max_bytes = max_bytes

    @property
    def has_begun(self) -> bool:
        """Whether the first byte of the latest reply has come."""
        return self._raw.has_begun

    def makefile(self, mode: str) -> "_KeptOpen":
        """`http.client` takes this object for the socket."""
        return self._file

    def read(self, method: str, wait: float, compress_after: float) -> Reply:
        """Raise `TooSlow` if a plain body is still arriving after `compress_after` seconds."""
        self._raw.expect(wait)
        with http.client.HTTPResponse(self, method=method) as response:  # type: ignore[arg-type]
            response.begin()
            self.will_close = bool(response.will_close)
            return Reply(response.status, response.headers, self._body(response, compress_after))

    def _body(self, response: http.client.HTTPResponse, compress_after: float) -> bytes:
        source: Any = response
        if response.headers.get("Content-Encoding") == "gzip":
            source, compress_after = gzip.GzipFile(fileobj=response), float("inf")
        body = io.BytesIO()  # it grows in place and is not copied at the end, as a join would be
        started = time.monotonic()
        while (response.length or 0) + body.tell() <= self._max_bytes:
            try:
                if not body.write(source.read(2**16)):
                    break
            except (EOFError, zlib.error):
                raise http.client.IncompleteRead(b"") from None
            if body.tell() > 2**16 and time.monotonic() - started > compress_after:
                raise TooSlow
        if (response.length or 0) + body.tell() > self._max_bytes:
            raise TooLong
        if response.length:
            raise http.client.IncompleteRead(b"")
        return body.getvalue()


class _Deadlined(io.RawIOBase):
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.has_begun = False
        self._socket = sock
        self._timeout = self._silence = timeout
        self._deadline = 0.0

    def expect(self, wait: float) -> None:
        """The server may stay silent for `wait` + `timeout` at first, and then for `timeout`."""
        patience = min(self._timeout * 6, max(self._timeout, MAX_PATIENCE))
        self._silence, self._deadline = wait + self._timeout, time.monotonic() + wait + patience
        self.has_begun = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError("the reply does not end")
        self._socket.settimeout(min(self._silence, remaining))
        self._silence = self._timeout
        count = self._socket.recv_into(buffer)
        self._deadline += count / MIN_RATE
        self.has_begun = True
        return count


class _KeptOpen(io.BufferedReader):  # type: ignore[type-arg,unused-ignore]
    def close(self) -> None:
        """`http.client` closes its file after each reply, but this one may hold the next."""
