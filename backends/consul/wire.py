"""HTTP/1.1 on a socket that is already open, by way of `http.client`, with deadlines."""

import gzip
import http.client
import io
import mmap
import socket
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_PATIENCE = 60.0
MIN_RATE = 10_000  # bytes per second: a reply that comes more slowly runs out of time
CHUNK = 2**16
MAX_ON_HEAP = 2**18


class Message(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    may_be_long: bool = False


class Reply(NamedTuple):
    code: int
    headers: http.client.HTTPMessage
    buffer: memoryview

    @property
    def body(self) -> bytes:
        """A copy. Decode what may be long from `buffer`."""
        return bytes(self.buffer)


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
        self._file = _KeptOpen(self._raw, CHUNK)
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

    def _body(self, response: http.client.HTTPResponse, compress_after: float) -> memoryview:
        source: Any = response
        if response.headers.get("Content-Encoding") == "gzip":
            source, compress_after = gzip.GzipFile(fileobj=response), float("inf")
        body, started = _Body(), time.monotonic()
        while (response.length or 0) + body.size <= self._max_bytes:
            try:
                if not (data := source.read(CHUNK)):
                    break
            except (EOFError, zlib.error):
                raise http.client.IncompleteRead(b"") from None
            body.append(data)
            if body.size > CHUNK and time.monotonic() - started > compress_after:
                raise TooSlow
        if (response.length or 0) + body.size > self._max_bytes:
            raise TooLong
        if response.length:
            raise http.client.IncompleteRead(b"")
        return body.view()


class _Body:
    """A long body is kept in mapped memory, which the system gets back when the reply is dropped.

    On the heap, the allocator would keep that memory, which is more than the snapshot takes.
    """

    def __init__(self) -> None:
        self.size = 0
        self._space: bytearray | mmap.mmap = bytearray()

    def append(self, data: bytes) -> None:
        end = self.size + len(data)
        if end > max(len(self._space), MAX_ON_HEAP):
            larger = mmap.mmap(-1, 4 * end, access=mmap.ACCESS_COPY)  # unused pages cost nothing
            larger.write(self.view())
            self._space = larger
        self._space[self.size : end] = data
        self.size = end

    def view(self) -> memoryview:
        return memoryview(self._space)[: self.size]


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
