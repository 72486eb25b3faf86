"""The dialer: a connection to one endpoint, with or without TLS, that blocks only in `wait`.

The caller therefore sets every deadline, and one thread can serve several connections. TLS runs on
memory buffers. That leaves one plain socket to wait for, and keeps SIGPIPE from a process that does
not ignore it.
"""

import contextlib
import os
import selectors
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Iterator

from discovery.toolkit import Process, at_fork

from .errors import Aborted, Dropped, Failure, TimedOut, from_os
from .names import Address, Lookup
from .route import Route

SHORT_READ, LONG_READ = 2**16, 2**20  # a long buffer costs more, but releases the GIL less often
LOOKUP_POLL = 0.05
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Socket:
    """A socket for one thread at a time. Others may `interrupt` it, or `send` during a `wait`."""

    def __init__(self, route: Route, greeting: bytes = b"") -> None:
        """If a `greeting` is given, it is sent first, and the dial succeeds only on an answer."""
        self.is_connected = False
        self.unsent = bytearray()
        self._route = route
        self._process = Process()
        self._lock = threading.RLock()  # so that `interrupt` never meets a reused descriptor
        self._interrupted = False
        self._raw: socket.socket | None = None
        self._address: Address | None = None
        self._tls: ssl.SSLObject | None = None
        self._from_peer, self._to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._read_size = SHORT_READ
        self._answer = b""
        self._lookup: Lookup | None = None
        self._is_connecting = False
        self._step_ends_at = 0.0
        self._dialing = self._dial(greeting)

    def connect(self) -> bool:
        """Take the dial as far as it goes without waiting, and say whether it is done."""
        if not self.is_connected:
            self._require_usable()
            next(self._dialing, None)
        return self.is_connected

    def send(self, data: bytes = b"") -> None:
        """Send without blocking. Bytes that do not fit stay in `unsent` for the next call."""
        raw = self._open_socket()
        try:
            if self._tls:
                if data:
                    self._tls.write(data)
                data = self._to_peer.read()
            self.unsent += data
            if self.unsent:
                del self.unsent[: raw.send(self.unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise from_os(error) from None

    def receive(self) -> bytes:
        """Return the bytes that have arrived, if any. Raises `Dropped` if the peer has closed."""
        if self._answer:
            answer, self._answer = self._answer, b""
            return answer
        data = self._receive_raw()
        return self._decrypt(self._tls, data) if self._tls else data

    def wait(self, seconds: float, waker: socket.socket | None = None) -> bool:
        """Block until there may be something to do. Return True if `waker` is readable."""
        self._require_usable()
        if not self.is_connected:
            seconds = max(0.0, min(seconds, self._step_ends_at - time.monotonic()))
        if self._lookup and self._lookup.thread:
            self._lookup.thread.join(min(seconds, LOOKUP_POLL))
            return False
        # Unlike the default selector, these need no descriptor of their own.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        writing = selectors.EVENT_WRITE if self.unsent or self._is_connecting else 0
        selector.register(self._open_socket(), selectors.EVENT_READ | writing)
        if waker:
            selector.register(waker, selectors.EVENT_READ)
        return any(
            key.fileobj is waker for key, _ in selector.select(0 if self._answer else seconds)
        )

    def blame_address(self) -> None:
        if self._address:
            self._route.resolver.note_failure(self._address)

    def interrupt(self) -> None:
        """End a `wait`, and make all later calls fail. Closing alone would not wake the waiter."""
        with self._lock:
            self._interrupted = True
            if self._raw and not self._process.inherited:
                with contextlib.suppress(OSError):
                    self._raw.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # the peer learns of it even if a forked child still has the descriptor
        self._dialing = iter(())
        self._replace(None)

    # Dialing. Each `yield` stands for a `wait`.

    def _dial(self, greeting: bytes) -> Iterator[None]:
        resolver, timeout = self._route.resolver, self._route.timeout
        ends_at = time.monotonic() + timeout
        self._step_ends_at = ends_at - timeout / 2 if resolver.known else ends_at
        lookup = self._lookup = resolver.look_up()
        while lookup.outcome is None and time.monotonic() < self._step_ends_at:
            yield
        self._lookup = None
        if not (addresses := lookup.outcome or resolver.known):
            raise Failure("was not looked up in time. Check its name, and DNS.")
        if isinstance(addresses, Failure):
            raise Failure(str(addresses))
        for index, address in enumerate(addresses):
            share = (ends_at - time.monotonic()) / min(len(addresses) - index, 3)
            self._address, self._step_ends_at = address, time.monotonic() + share
            try:
                for _ in self._open(address, greeting):
                    if time.monotonic() >= self._step_ends_at:
                        raise TimedOut
                    yield
            except Failure:
                self._require_usable()
                self.blame_address()
                if index == len(addresses) - 1:
                    raise
            else:
                self.is_connected = True
                return

    def _open(self, address: Address, greeting: bytes) -> Iterator[None]:
        route = self._route
        self.unsent, self._tls = bytearray(), None
        try:
            yield from self._open_raw(address)
            if route.tls:
                yield from self._shake_hands(route.tls, route.server_name)
        except OSError as error:
            raise from_os(error) from None
        if greeting:
            self.send(greeting)
            while not (answer := self.receive()):
                yield
                self.send()
            self._answer = answer

    def _open_raw(self, address: Address) -> Iterator[None]:
        family, place = address
        self._replace(raw := socket.socket(family, socket.SOCK_STREAM))
        raw.setblocking(False)
        if self._route.endpoint.transport != "unix":
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._is_connecting = True
        with contextlib.suppress(BlockingIOError):
            raw.connect(place)
        while not _has_peer(raw):
            if number := raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
            yield
        self._is_connecting = False

    def _shake_hands(self, context: ssl.SSLContext, name: str) -> Iterator[None]:
        self._from_peer, self._to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = self._tls = context.wrap_bio(self._from_peer, self._to_peer, server_hostname=name)
        while True:
            try:
                tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                self.send()
            yield
            self._from_peer.write(self._receive_raw())

    # The plain socket

    def _receive_raw(self) -> bytes:
        try:
            data = self._open_socket().recv(self._read_size)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise from_os(error) from None
        if not data:
            self._require_usable()
            raise Dropped
        self._read_size = SHORT_READ if len(data) < SHORT_READ else LONG_READ
        return data

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        self._from_peer.write(data)
        records = []
        try:
            while self._from_peer.pending and (record := tls.read(SHORT_READ)):
                records.append(record)
            if data and not records:  # the peer has ended TLS in good order
                raise Dropped
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise from_os(error) from None
        return b"".join(records)

    def _open_socket(self) -> socket.socket:
        self._require_usable()
        assert self._raw
        return self._raw

    def _require_usable(self) -> None:
        # Under gevent a reader lives on in a forked child, and would take the parent's reply.
        if self._interrupted or self._process.inherited:
            raise Aborted

    def _replace(self, raw: socket.socket | None) -> None:
        with self._lock:
            old, self._raw = self._raw, raw
            if old:
                old.close()
        if raw:
            _open_sockets.add(raw)


def _has_peer(raw: socket.socket) -> bool:
    try:
        raw.getpeername()
    except OSError as error:
        if error.errno is None:  # raised by a signal handler, not by the system
            raise
        return False
    return True


def _close_inherited() -> None:
    """Close the parent's sockets in a forked child, which would otherwise keep them open."""
    for raw in list(_open_sockets):
        raw.close()


_open_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
at_fork(after_in_child=_close_inherited)
