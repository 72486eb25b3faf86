"""A TCP link between a client and a real server that breaks on request."""

import abc
import collections
import contextlib
import http.client
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from discovery._cli.local import Server

L = TypeVar("L", bound="Listener")

IN_FLIGHT = 64  # chunks in each direction of a connection
HTTP2_PREFACE, HTTP2_DATA = 24, 0  # its length, and a type of frame


class Listener(abc.ABC):
    """Accepts connections on loopback, and gives each a thread that runs `serve`."""

    def __init__(self) -> None:
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.accepted = 0
        self._open: set[socket.socket] = set()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def __enter__(self: L) -> L:
        self.spawn(self._accept)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
        self._threads[0].join()
        self._socket.close()
        self.drop_connections()
        for thread in self._threads:
            thread.join()

    @abc.abstractmethod
    def serve(self, client: socket.socket) -> None: ...

    def spawn(self, function: Callable[..., object], *args: object) -> threading.Thread:
        thread = threading.Thread(target=function, args=args, name="proxy", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    @contextlib.contextmanager
    def tracked(self, sock: socket.socket) -> Iterator[socket.socket]:
        self._open.add(sock)
        try:
            with sock, contextlib.suppress(OSError, http.client.HTTPException):
                if self._closed:  # so that the block ends at its first use of the socket
                    sock.close()
                yield sock
        finally:
            self._open.discard(sock)

    def drop_connections(self) -> None:
        for sock in list(self._open):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._socket.accept()
            except OSError:  # the process is out of descriptors
                time.sleep(0.01)
                continue
            if self._closed:
                sock.close()
                return
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.accepted += 1
            self.spawn(self._serve, sock)

    def _serve(self, sock: socket.socket) -> None:
        with self.tracked(sock):
            self.serve(sock)


class Cable(Listener):
    """A TCP link that can be cut, slowed, or made to swallow packets."""

    def __init__(self, kind: str, server: Server) -> None:
        super().__init__()
        self.url = f"{kind}://{self.address}"
        self.downloaded = 0
        self.upstream = ("127.0.0.1", server.port)
        self._mode = "up"
        self._era = 0
        self._delay = self._seconds_per_byte = self._free_at = 0.0
        self._reply_delay = 0.0
        self._lock = threading.Lock()

    def slow(
        self, round_trip: float = 0.0, rate: float | None = None, replies: float = 0.0
    ) -> None:
        """`rate` is in bytes per second from the server. All connections share it.

        `replies` is a further delay, for that direction alone.
        """
        self._delay, self._seconds_per_byte = round_trip / 2, 1 / rate if rate else 0.0
        self._reply_delay = replies

    def cut(self) -> None:
        self._mode = "cut"
        self.drop_connections()

    def swallow(self) -> None:
        """Connections that exist now, or are made before `mend`, stay silent for ever."""
        self._mode = "swallow"
        self._era += 1

    def mend(self) -> None:
        self._mode = "up"

    def serve(self, client: socket.socket) -> None:
        era = self._era if self._mode == "up" else None
        if self._mode != "cut":
            with self.tracked(socket.socket()) as server:
                server.connect(self.upstream)
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                down = self.spawn(self._pump, server, client, era, True)
                self._pump(client, server, era, False)
                down.join()

    def _pump(
        self, source: socket.socket, sink: socket.socket, era: int | None, down: bool
    ) -> None:
        with contextlib.suppress(OSError):
            for data in self._delayed(source):
                if down and self._seconds_per_byte:
                    self._wait_for_turn(len(data))
                if era == self._era:
                    self.downloaded += len(data) * down
                    sink.sendall(data)
        if era == self._era or not down:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def _delayed(self, source: socket.socket) -> Iterator[bytes]:
        """Each chunk after the link's delay. Reading goes on meanwhile, so delays do not add up."""
        on_its_way: collections.deque[tuple[float, bytes]] = collections.deque()
        poller, ended, down = select.poll(), False, source.getsockname()[1] != self.port
        poller.register(source, select.POLLIN)
        while on_its_way or not ended:
            left = on_its_way[0][0] - time.monotonic() if on_its_way else None
            if left is not None and left <= 0:
                yield on_its_way.popleft()[1]
            elif left is not None and (ended or len(on_its_way) == IN_FLIGHT):
                time.sleep(left)
            elif left is None or poller.poll(left * 1000):
                data = source.recv(8192 if self._seconds_per_byte else 65536)
                if not (ended := not data):
                    on_its_way.append(
                        (time.monotonic() + self._delay + self._reply_delay * down, data)
                    )

    def _wait_for_turn(self, size: int) -> None:
        with self._lock:
            start = max(self._free_at, time.monotonic() - 0.005)  # a sleep always overruns a little
            sent_at = self._free_at = start + size * self._seconds_per_byte
        time.sleep(max(0.0, sent_at - time.monotonic()))


class CountingCable(Cable):
    """Counts the requests that pass: HTTP requests to Consul, and gRPC messages to etcd."""

    requests = 0

    def _delayed(self, source: socket.socket) -> Iterator[bytes]:
        from_client, unread, skip = source.getsockname()[1] == self.port, b"", HTTP2_PREFACE
        for data in super()._delayed(source):
            count = data.count(b" HTTP/1.1\r\n") * from_client
            if from_client and self.url.startswith("etcd"):
                unread += data
                while len(header := unread[skip : skip + 9]) == 9:  # of an HTTP/2 frame
                    length = int.from_bytes(header[:3], "big")
                    count += header[3] == HTTP2_DATA and length > 0
                    unread, skip = unread[skip + 9 :], length
            with self._lock:
                self.requests += count
            yield data
