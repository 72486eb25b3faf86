"""The relay's end of one connection. It never blocks."""

import collections
import socket
import threading
from collections.abc import Callable, Iterable, Iterator

from .._helpers import NO_SIGPIPE
from .._sharing import MAX_REQUEST, REQUESTS, FrameReader, Request
from .._threads import now


class Peer:
    """A connection from a worker. Any thread may send, and the server's thread does the rest.

    Callers send only while `is_idle`. So however slow a worker is, the relay holds at most one
    message or change for it, and the same bytes serve all workers.
    """

    def __init__(self, sock: socket.socket, on_backlog: Callable[["Peer"], None]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.opened_at = now()
        self._on_backlog = on_backlog
        self._reader = FrameReader(REQUESTS, MAX_REQUEST)
        self._lock = threading.Lock()
        self._unsent: collections.deque[bytes | memoryview] = collections.deque()
        self._broken = False

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self._unsent or self._broken)

    def send(self, frames: Iterable[bytes]) -> None:
        with self._lock:
            self._unsent.extend(frames)
        if not self.flush():
            self._on_backlog(self)

    def flush(self) -> bool:
        """Send what the socket takes, and say whether nothing is left."""
        with self._lock:
            try:
                while self._unsent and not self._broken:
                    head = self._unsent[0]
                    if (sent := self.socket.send(head, NO_SIGPIPE)) < len(head):
                        self._unsent[0] = memoryview(head)[sent:]
                    else:
                        self._unsent.popleft()
            except BlockingIOError:
                return False
            except OSError:  # the server sees the end of the connection, and drops it
                self._broken = True
            self._unsent.clear()
            return True

    def receive(self) -> Iterator[Request]:
        try:
            data = self.socket.recv(65536)
        except BlockingIOError:
            return iter(())
        if not data:
            raise ConnectionResetError
        return self._reader.read(data)

    def close(self) -> None:
        with self._lock:
            self._broken = True
            self._unsent.clear()
            self.socket.close()
