"""A blocking connection to a relay. All of its errors are `OSError`s."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from .._helpers import NO_SIGPIPE
from .._threads import Process, now
from .address import check_peer
from .protocol import (
    MAX_REPLY,
    REPLIES,
    Declined,
    FrameReader,
    ProtocolError,
    Reply,
    Request,
    Unwelcome,
    frame,
)

R = TypeVar("R", bound=Reply)

BACKLOG_PAUSE = 0.02
MAX_WAIT = 3.0  # seconds to wait for a relay before going direct. It is less than `ready_timeout`.


class Channel:
    """A socket to the relay. One thread uses and closes it, and any thread may interrupt it."""

    def __init__(self) -> None:
        self.peer_pid: int | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._reader = FrameReader(REPLIES, MAX_REPLY)
        self._messages: Iterator[Reply] = iter(())
        self._process = Process()
        self._lock = threading.RLock()
        self._interrupted = False

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.interrupt()  # closing is not enough if a forked child has a copy
        with self._lock:
            self._socket.close()

    def open(self, path: Path, request: Request, expected: type[R], timeout: float) -> R:
        """Connect, and exchange the first messages."""
        deadline = now() + timeout
        self.set_timeout(timeout)
        while not self._interrupted:
            try:
                self._socket.connect(str(path))
                break
            except BlockingIOError:  # its queue of connections is full
                if now() > deadline:
                    raise TimeoutError from None
                time.sleep(BACKLOG_PAUSE)
        if self._interrupted:
            raise ConnectionAbortedError
        self.peer_pid = check_peer(self._socket)
        self.send(request)
        if isinstance(reply := self.receive(), Declined):
            raise Unwelcome(reply.reason)
        if not isinstance(reply, expected):
            raise ProtocolError(f"it answered with a {type(reply).__name__}")
        return reply

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, request: Request) -> None:
        self._process.park_if_inherited()
        self._socket.sendall(frame(request), NO_SIGPIPE)

    def receive(self) -> Reply:
        while (message := next(self._messages, None)) is None:
            # Peek first: under gevent a forked child resumes this call, and must consume no byte.
            try:
                self._socket.recv(1, socket.MSG_PEEK)
            finally:
                self._process.park_if_inherited()
            if self._interrupted or not (data := self._socket.recv(65536)):
                raise ConnectionResetError("it closed the connection")
            self._messages = self._reader.read(data)
        return message

    def has_more(self) -> bool:
        """Whether another message has begun to arrive. Only for a channel without a timeout."""
        if self._reader.has_more:
            return True
        self.set_timeout(0)
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return False
        finally:
            self.set_timeout(None)

    def interrupt(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._interrupted = True
            if not self._process.inherited:
                self._socket.shutdown(socket.SHUT_RDWR)


def explain_failure(error: Exception) -> str:
    if isinstance(error, TimeoutError) and error.args in ((), ("timed out",)):
        return "it does not answer"
    return str(error) if isinstance(error, OSError) else f"unexpected {error!r}"
