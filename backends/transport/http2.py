"""HTTP/2: many exchanges on one connection, with no thread of its own.

One of the waiting callers, the *reader*, reads the socket for all of them. When its own data has
arrived, it wakes another caller to take over. So a lone watch gets its events with no hand-over
between threads.
"""

import contextlib
import math
import socket
import threading
import time

import h2.events
import h2.exceptions
from h2.errors import ErrorCodes

from discovery.toolkit import Process

from .errors import Aborted, Failure, Garbled, NotHandled, from_os
from .frames import MAX_FRAME, STREAM_WINDOW, Data, Event, Framing, GoAway, Headers
from .route import Route
from .socket import Socket

MAX_EXCHANGES = 100  # on one connection. For each new one, `h2` looks at all that are open.
MAX_STREAM_ID = 2**30
MAX_UNSENT = 2**20  # bytes. Above this, bodies wait. At four times this, the server is flooding us.
DRAIN_READS = 4
LONGEST_WAIT = 3600.0
MAX_LINGER = 60.0


class Exchange:
    """A request and its reply. One thread reads it, and any may cancel it."""

    def __init__(
        self, connection: "Http2Connection", headers: Headers, body: bytes, *, stays_open: bool
    ) -> None:
        self.fields: dict[bytes, bytes] = {}
        """The reply's headers and trailers."""
        self.has_ended = False
        self.failure: Failure | None = None
        self.headers = headers
        self.unsent = memoryview(body)
        self.stays_open = stays_open
        self.stream_id = 0
        self.inbox = bytearray()
        self.owed = 0
        """The bytes of the stream's window that the server has used and not been granted again."""
        self.bell = threading.Lock()
        self.bell.acquire()
        self._connection = connection

    @property
    def has_news(self) -> bool:
        return bool(self.inbox or self.has_ended or self.failure)

    def wait(self, seconds: float) -> bool:
        """Wait for data, the reply's end or a failure, and return whether any has come."""
        if not self.has_news:
            self._connection.wait(self, seconds)
        return self.has_news

    def read(self, seconds: float) -> bytes:
        """The next part of the reply. It is empty at the end, or if nothing comes in time."""
        self.wait(seconds)
        return self._connection.take(self)

    def cancel(self) -> None:
        """Make the thread that reads this exchange raise at once, unless the exchange is over."""
        if not (self.has_ended or self.failure):
            self._connection.cancel(self)

    def ring(self) -> None:
        """Wake the thread that waits for this exchange. Hold the connection's lock to call this."""
        if self.bell.locked():
            self.bell.release()


class Http2Connection:
    """A connection that dials when its first exchange starts.

    `capacity` is the most exchanges at once. It is a guess until the server's settings arrive.
    """

    def __init__(self, route: Route, capacity: int) -> None:
        self.capacity = capacity
        self.is_retired = False
        """Whether it takes no more exchanges. It then closes when the last has ended."""
        self._framing = Framing()
        self._socket = Socket(route, greeting=self._framing.output())
        try:
            self._waker, self._wakee = socket.socketpair()
        except OSError as error:
            raise from_os(error) from None
        self._waker.setblocking(False)
        self._process = Process()
        self._lock = threading.RLock()
        self._has_settings = False
        self._linger = min(3 * route.timeout, MAX_LINGER)
        self._trusted_until = math.inf  # a NAT forgets an idle connection, and tells nobody
        self._queued: list[Exchange] = []  # until the server's settings have come
        self._streams: dict[int, Exchange] = {}
        self._reader: Exchange | None = None
        self._waiting: dict[Exchange, None] = {}

    @property
    def load(self) -> int:
        return len(self._streams) + len(self._queued)

    def start(self, exchange: Exchange) -> bool:
        """Start the exchange, or return False if there is no room. Errors go to its `failure`."""
        with self._lock:
            if not self.load and time.monotonic() > self._trusted_until:
                self.close()
            if self._reader is None and self._has_settings:
                self._drain()
            if self.is_retired or self.load >= self.capacity:
                return False
            self._queued.append(exchange)
            self._work(read=self._reader is None and not self._has_settings)
            return True

    def wait(self, exchange: Exchange, seconds: float) -> None:
        try:
            self._await_news(exchange, time.monotonic() + seconds)
        finally:
            self._step_back(exchange)

    def take(self, exchange: Exchange) -> bytes:
        """Return the exchange's received data. Only this lets the server send more of it."""
        with self._lock:
            data = bytes(exchange.inbox)
            exchange.inbox.clear()
            if exchange.owed > STREAM_WINDOW // 2 and exchange.stream_id in self._streams:
                self._framing.refill(exchange.stream_id, exchange.owed)
                exchange.owed = 0
                self._work(read=False)
        if not data and exchange.failure:
            raise exchange.failure
        return data

    def cancel(self, exchange: Exchange) -> None:
        if not self._process.inherited:
            with self._lock:
                self._end(exchange, Aborted())
                self._work(read=False)
                if self._reader is exchange:
                    self._wake_reader()

    def close(self) -> None:
        with self._lock:
            self._fail(Aborted())

    # Taking turns at reading

    def _await_news(self, exchange: Exchange, until: float) -> None:
        left = math.inf
        while left > 0:
            if self._process.inherited:
                raise Aborted
            with self._lock:
                if exchange.has_news:
                    return
                self._waiting[exchange] = None
                self._reader = self._reader or exchange
            left = max(0.0, min(until - time.monotonic(), LONGEST_WAIT))
            if self._reader is not exchange:
                exchange.bell.acquire(timeout=left)
                continue
            with contextlib.suppress(Aborted):  # `_work` below meets the same error
                if self._socket.wait(left, self._wakee) and not self._process.inherited:
                    self._wakee.recv(4096)
            with self._lock:
                self._work()

    def _step_back(self, exchange: Exchange) -> None:
        with self._lock:
            self._waiting.pop(exchange, None)
            if self._reader is exchange:
                self._reader = None
            if self._reader is None:
                if self._waiting:
                    next(iter(self._waiting)).ring()
                self._close_if_done()

    def _wake_reader(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it has been woken already
            self._waker.send(b"!")

    # The rest runs under the lock, and never blocks.

    def _drain(self) -> None:
        """Handle what arrived while nobody was reading: pings, a GOAWAY or the connection's end."""
        for _ in range(DRAIN_READS):
            if self.is_retired or not self._work():
                break

    def _work(self, *, read: bool = True) -> bool:
        """Do all the I/O that is possible without blocking, and say whether anything was received.

        While there is a reader, only its thread may pass `read=True`.
        """
        data = b""
        try:
            if read and self._socket.connect() and (data := self._socket.receive()):
                for event in self._framing.receive(data):
                    self._handle(event)
            if self._socket.is_connected:
                self._write()
                if self._socket.unsent and self._reader and not read:
                    self._wake_reader()  # so that it also waits for the socket to be writable
            self._close_if_done()
        except Failure as failure:
            self._fail(failure)
        except h2.exceptions.H2Error:
            self._fail(Garbled("is not valid HTTP/2"))
        except BaseException:
            self._fail(Aborted())  # a frame may be half written or half read
            raise
        return bool(data)

    def _write(self) -> None:
        while self._queued and self._has_settings:
            exchange = self._queued[0]
            if self.is_retired or len(self._streams) >= self.capacity:
                self._end(exchange, NotHandled())
                continue
            exchange.stream_id = self._framing.h2.get_next_available_stream_id()
            self._streams[exchange.stream_id] = self._queued.pop(0)
            self._framing.h2.send_headers(exchange.stream_id, exchange.headers)
            self.is_retired = exchange.stream_id > MAX_STREAM_ID
        while True:
            has_more = [self._write_body(each) for each in self._streams.values() if each.unsent]
            if (output := self._framing.output()) or self._socket.unsent:
                self._socket.send(output)
            if not any(has_more) or len(self._socket.unsent) > MAX_UNSENT:
                break
        if len(self._socket.unsent) > 4 * MAX_UNSENT:
            raise Failure("keeps sending frames, but does not read the answers to them.")

    def _write_body(self, exchange: Exchange) -> bool:
        """Write one frame of the body if there is room. Say whether the server can take another."""
        protocol, body = self._framing.h2, exchange.unsent
        room = min(protocol.local_flow_control_window(exchange.stream_id), MAX_FRAME)
        if room <= 0 or len(self._socket.unsent) > MAX_UNSENT:
            return room > 0
        exchange.unsent = body[room:]
        is_last = not (exchange.unsent or exchange.stays_open)
        protocol.send_data(exchange.stream_id, bytes(body[:room]), end_stream=is_last)
        return bool(exchange.unsent)

    def _handle(self, event: Event) -> None:
        exchange = self._streams.get(getattr(event, "stream_id", 0))
        match event:
            case Data() if exchange:
                exchange.inbox += event.data
                exchange.owed += event.size
                exchange.ring()
                if exchange.owed > STREAM_WINDOW:
                    self._end(exchange, Garbled("overruns its window"))
                elif event.is_last:
                    self._end(exchange, None)
            case h2.events.ResponseReceived() | h2.events.TrailersReceived() if exchange:
                exchange.fields.update(event.headers or ())
            case h2.events.StreamEnded() if exchange:
                self._end(exchange, None)
            case h2.events.StreamReset() if exchange:
                if event.error_code == ErrorCodes.REFUSED_STREAM:
                    self.is_retired = True
                    self._end(exchange, NotHandled())
                else:
                    self._end(exchange, Failure("reset the request. It may be stopping."))
            case h2.events.RemoteSettingsChanged():
                offered = self._framing.h2.remote_settings.max_concurrent_streams
                self._has_settings, self.capacity = True, min(offered, MAX_EXCHANGES)
            case GoAway(last_stream_id):
                self.is_retired = True
                for each in [*self._queued, *self._streams.values()]:
                    if not 0 < each.stream_id <= last_stream_id:
                        self._end(each, NotHandled())

    def _end(self, exchange: Exchange, failure: Failure | None) -> None:
        if exchange in self._queued:
            self._queued.remove(exchange)
        elif self._streams.pop(exchange.stream_id, None) is None:
            return
        # An unfinished dial is not kept while idle, or it would be resumed after its deadline.
        self._trusted_until = time.monotonic() + self._linger * self._has_settings
        exchange.has_ended, exchange.failure = failure is None, failure
        exchange.ring()
        stream = self._framing.h2.streams.get(exchange.stream_id)
        if stream and not stream.closed:
            with contextlib.suppress(h2.exceptions.H2Error):  # the connection has failed
                self._framing.h2.reset_stream(exchange.stream_id, ErrorCodes.CANCEL)

    def _fail(self, failure: Failure) -> None:
        self.is_retired = True
        self._socket.interrupt()
        for exchange in [*self._queued, *self._streams.values()]:
            self._end(exchange, failure)
        self._close_if_done()

    def _close_if_done(self) -> None:
        """Close the sockets once the connection is retired and unused."""
        # Never close under a reader: the descriptors it waits on could be reused for other files.
        if self.is_retired and not self.load and self._reader is None:
            self._socket.close()
            self._waker.close()
            self._wakee.close()
