"""HTTP/1.1 by way of `h11`: one keep-alive connection, on which requests are pipelined."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import h11

from .body import CHUNK, Body
from .deadline import Deadline
from .errors import Dropped, Failure, Garbled, TimedOut, TooLong
from .route import Route
from .socket import Socket

IN_FLIGHT = 128  # requests
SLOW_FROM = 2**16  # bytes. A shorter reply is not worth compressing.
MAX_WAIT = 86400.0  # the system cannot wait for much longer at once


class Message(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    may_be_long: bool = False
    is_repeatable: bool = True


class Reply(NamedTuple):
    code: int
    headers: Mapping[str, str]
    """The headers, keyed by their names in lower case."""
    buffer: memoryview

    @property
    def body(self) -> bytes:
        """A copy of the body. To avoid copying a long body, decode it from `buffer`."""
        return bytes(self.buffer)


class TooSlow(Exception):
    """The reply is long and the link is slow, so it should be asked for again, compressed."""


class Http1Connection:
    """A connection that one thread uses at a time, except that any thread may `interrupt` it."""

    def __init__(self, route: Route, max_bytes: int) -> None:
        self.is_open = True
        self.is_new = True
        """True until the connection has delivered a reply and stayed open afterwards."""
        self.is_receiving = False
        """Whether the reply to the latest request has begun to arrive."""
        self.route = route
        self._socket = Socket(route)
        self._max_bytes = max_bytes
        self._host = route.authority.decode()
        self._unread = memoryview(b"")
        self._endless: h11.Connection | None = None

    def exchange(
        self,
        messages: Sequence[Message],
        timeout: float,
        wait: float = 0.0,
        *,
        compress: bool = False,
    ) -> list[Reply]:
        """Send the requests at once, and then read their replies, which takes one round trip.

        If the server closes the connection after some replies, as a proxy may, those are returned.
        The server may hold each reply back for `wait` seconds.
        """
        replies: list[Reply] = []
        try:
            for parser, message in self._send(messages[:IN_FLIGHT], timeout, compress):
                patience = timeout / 2 if message.may_be_long and not compress else math.inf
                head = self._read_head(parser, deadline := Deadline(timeout, wait))
                replies.append(self._read_body(parser, head, deadline, patience))
                if parser.their_state is not h11.DONE:
                    self.close()
                    break
                self.is_new = False
        except BaseException as error:
            if isinstance(error, TimedOut):
                self._socket.blame_address()
            self.close()
            if not (replies and isinstance(error, Dropped)):
                raise
        return replies

    def begin(self, message: Message, timeout: float) -> Reply:
        """Send a request for a streamed reply. If its status is 200, `read_part` reads the body.

        The connection cannot be used for other requests afterwards.
        """
        ((parser, _),) = self._send([message], timeout, compress=False)
        head = self._read_head(parser, deadline := Deadline(timeout))
        self._endless = parser
        return head if head.code == 200 else self._read_body(parser, head, deadline, math.inf)

    def read_part(self, seconds: float) -> bytes | None:
        """Return more of the body: None if nothing comes in time, and b"" at its proper end."""
        assert self._endless
        self.is_receiving = False  # so that the connection's end is not taken for the body's
        try:
            part = self._next_event(self._endless, Deadline(min(seconds, MAX_WAIT)))
        except TimedOut:
            return None
        return part.data if isinstance(part, h11.Data) else b""

    def close_if_hung_up(self) -> None:
        """Close this idle connection if anything has arrived, which can only mean that it ended."""
        try:
            if self._unread or (self._socket.is_connected and self._socket.receive()):
                self.close()
        except Failure:
            self.close()

    def interrupt(self) -> None:
        """Fail the request that is under way, and every later one."""
        self.is_open = False
        self._socket.interrupt()

    def close(self) -> None:
        self.is_open = False
        self._socket.close()

    def _send(
        self, messages: Sequence[Message], timeout: float, compress: bool
    ) -> list[tuple[h11.Connection, Message]]:
        self.is_receiving = False
        while not self._socket.connect():
            self._socket.wait(timeout)
        # h11 does not pipeline, so each request has a parser of its own.
        parsers = [(h11.Connection(h11.CLIENT), each) for each in messages]
        self._socket.send(b"".join(self._encode(*each, compress) for each in parsers))
        return parsers

    def _encode(self, parser: h11.Connection, message: Message, compress: bool) -> bytes:
        headers = [("Host", self._host), *message.headers.items()]
        if message.body is not None or message.method != "GET":
            headers.append(("Content-Length", str(len(message.body or b""))))
        if compress and message.may_be_long:
            headers.append(("Accept-Encoding", "gzip"))
        head = parser.send(h11.Request(method=message.method, target=message.url, headers=headers))
        body = parser.send(h11.Data(message.body)) if message.body else b""
        return head + body + parser.send(h11.EndOfMessage())

    def _read_head(self, parser: h11.Connection, deadline: Deadline) -> Reply:
        self.is_receiving = bool(self._unread)
        while not isinstance(head := self._next_event(parser, deadline), h11.Response):
            pass  # an interim reply, such as 100 Continue
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Reply(head.status_code, headers, memoryview(b""))

    def _read_body(
        self, parser: h11.Connection, head: Reply, deadline: Deadline, patience: float
    ) -> Reply:
        """Read the body, and return the complete reply.

        Raises `TooSlow` if a long, uncompressed body is still arriving after `patience` seconds.
        """
        headers = head.headers
        if int(headers.get("content-length", 0)) > self._max_bytes:
            raise TooLong(self._max_bytes)
        is_gzip = headers.get("content-encoding") == "gzip"
        body, slow_at = Body(self._max_bytes, is_gzip=is_gzip), time.monotonic() + patience
        while isinstance(part := self._next_event(parser, deadline), h11.Data):
            deadline.note_progress(len(part.data))
            body.append(part.data)
            if body.size > SLOW_FROM and time.monotonic() > slow_at and not is_gzip:
                raise TooSlow
        if surplus := parser.trailing_data[0]:
            self._unread = memoryview(surplus + self._unread)
        return Reply(head.code, headers, body.finish())

    def _next_event(self, parser: h11.Connection, deadline: Deadline) -> object:
        in_body = parser.their_state is h11.SEND_BODY
        try:
            while (event := parser.next_event()) is h11.NEED_DATA:
                # h11 copies its input twice. With small parts, those copies reuse the same memory.
                data = self._unread or memoryview(self._receive(deadline))
                self._unread = data[CHUNK:] or memoryview(b"")
                parser.receive_data(data[:CHUNK])  # type: ignore[arg-type]
        except h11.RemoteProtocolError:
            has_ended = parser.trailing_data[1]
            raise Garbled("is truncated" if in_body and has_ended else "is not HTTP") from None
        return event

    def _receive(self, deadline: Deadline) -> bytes:
        """Wait for more bytes, and return them.

        Return b"" if the connection ends once a reply has begun, since that can mark a body's end.
        """
        while True:
            deadline.check()
            self._socket.wait(deadline.left)
            try:
                if data := self._socket.receive():
                    self.is_receiving = True
                    return data
                self._socket.send()
            except Dropped:
                if not self.is_receiving:
                    raise
                return b""
