"""A TCP link between a client and a real server that breaks on request."""

import abc
import contextlib
import http.client
import socket
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from discovery._cli.local import Server

L = TypeVar("L", bound="Listener")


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
                if self._closed:
                    sock.shutdown(socket.SHUT_RDWR)
                yield sock
        finally:
            self._open.discard(sock)

    def drop_connections(self) -> None:
        for sock in list(self._open):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while True:
            sock, _ = self._socket.accept()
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
    """A TCP link that can be cut, or made to swallow packets."""

    def __init__(self, kind: str, server: Server) -> None:
        super().__init__()
        self.url = f"{kind}://{self.address}"
        self.downloaded = 0
        self.upstream = ("127.0.0.1", server.port)
        self._mode = "up"
        self._era = 0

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
            while data := source.recv(65536):
                if era == self._era:
                    self.downloaded += len(data) * down
                    sink.sendall(data)
        if era == self._era or not down:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
