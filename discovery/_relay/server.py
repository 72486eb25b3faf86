"""The relay's main loop. It never waits for a worker or for the registry."""

import contextlib
import logging
import os
import selectors
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from .._model import DiscoveryError, Refused, Unavailable
from .._sharing import (
    AskTime,
    Declined,
    Description,
    Hello,
    Inspect,
    ProtocolError,
    Request,
    Subscribe,
    Time,
    Welcome,
    access_digest,
    check_peer,
    frame,
    to_bytes,
)
from .._threads import CallbackPool, Process, Scheduler, now
from ..backend import Backend
from .feed import Feed
from .hub import LINGER, Hub, Upstream
from .peer import Peer
from .server_socket import ServerSocket

log = logging.getLogger("discovery")

TIDY_EVERY = 1.0
MAX_SILENCE = 5.0  # seconds in which a new connection must say what it is for


class Server:
    def __init__(
        self,
        backend: Backend,
        path: Path,
        connect: Callable[[dict[str, Any]], Upstream],
        log_file: str | None,
    ) -> None:
        """`connect` makes a client, given a worker's terms as options.

        A relay without a `log_file` runs in the foreground, and stays when no worker is left.
        """
        self._backend = backend
        self._connect = connect
        self._folder = os.getcwd() if log_file else None
        self._log_file = to_bytes(log_file) if log_file else None
        self._registry = f"{backend.settings.url.backend}://{','.join(map(str, backend.endpoints))}"
        self._socket = ServerSocket(path, foreground=not log_file)
        self._scheduler = Scheduler()
        self._pool = CallbackPool(self._scheduler)
        self._hubs: dict[int, Hub] = {}
        self._peers: dict[Peer, Hub | Feed | None] = {}
        self._served = 0
        self._backlogged: set[Peer] = set()
        self._used_at = self._tidy_at = now()
        self._trouble: str | None = None
        self._selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._selector.register(self._socket.socket, selectors.EVENT_READ)

    def run(self) -> None:
        """Serve until no worker is left. Raise `Unavailable` if the socket is taken away."""
        log.info("relaying %s at %s", self._registry, self._socket.path)
        try:
            while not self._log_file or now() - self._used_at < LINGER:
                self._turn()
            log.info("exiting, because no worker is connected")
        finally:
            self._close()

    def _turn(self) -> None:
        due = min([self._tidy_at, *(hub.report_at for hub in self._hubs.values())])
        for key, events in self._selector.select(max(0.0, due - now())):
            if key.fileobj is self._wake_reader:
                self._wake_reader.recv(4096)
            elif key.fileobj is self._socket.socket:
                self._accept()
            elif key.data in self._peers:
                self._serve(key.data, events)
        while self._backlogged:
            if (peer := self._backlogged.pop()) in self._peers:
                both = selectors.EVENT_READ | selectors.EVENT_WRITE
                self._selector.modify(peer.socket, both, peer)
        for hub in self._hubs.values():
            if hub.report_at <= now():
                hub.report()
        if self._tidy_at <= now():
            self._tidy()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # a wake-up is pending already, or the relay is leaving
            self._wake_writer.send(b"\0")

    def _note_backlog(self, peer: Peer) -> None:
        self._backlogged.add(peer)
        self._wake()

    # Connections

    def _accept(self) -> None:
        try:
            if len(self._peers) >= self._socket.max_peers:
                raise OSError("the relay has too many: raise its limit on open files")
            sock, _ = self._socket.socket.accept()
        except BlockingIOError:
            return
        except OSError as error:
            self._complain(f"cannot accept a connection: {error}")
            self._selector.unregister(self._socket.socket)  # until `_tidy`, so as not to spin
            return
        try:
            check_peer(sock)
        except OSError as error:
            self._complain(f"refusing a connection: {error}")
            sock.close()
            return
        self._peers[peer := Peer(sock, self._note_backlog)] = None
        self._selector.register(sock, selectors.EVENT_READ, peer)

    def _serve(self, peer: Peer, events: int) -> None:
        try:
            if events & selectors.EVENT_WRITE and peer.flush():
                self._selector.modify(peer.socket, selectors.EVENT_READ, peer)
                if isinstance(feed := self._peers[peer], Feed):
                    feed.drained(peer)
            for request in peer.receive() if events & selectors.EVENT_READ else ():
                self._handle(peer, request)
        except ConnectionError:
            self._drop(peer)
        except Exception as error:
            reason = str(error) if isinstance(error, OSError | DiscoveryError) else repr(error)
            if isinstance(error, DiscoveryError) and peer.is_idle:
                peer.send([frame(Declined(ascii(reason)[1:-1]))])
            self._complain(f"ending a connection: {reason}")
            self._drop(peer)

    def _handle(self, peer: Peer, request: Request) -> None:
        match request, self._peers[peer]:
            case Hello() | Subscribe(), None if self._served >= self._socket.max_served:
                raise Refused("the relay is full: raise its limit on open files")
            case Hello() as hello, None:
                if hello.access != self._access():
                    raise Refused("the relay finds other credentials under the same file paths")
                hub = self._hub_for(hello)
                hub.join(peer, hello)
                self._peers[peer], self._used_at = hub, now()
                self._served += 1
                peer.send([frame(Welcome(now(), hub.token, Process().pid, self._log_file))])
            case AskTime(asked=asked), Hub():
                if peer.is_idle:
                    peer.send([frame(Time(asked, now()))])
            case Subscribe(hub=token, subject=subject, max_age=max_age), None if (
                token in self._hubs
            ):
                feed = self._hubs[token].feed(subject)
                feed.add(peer, max_age)
                self._peers[peer] = feed
                self._served += 1
            case Inspect(), None if peer.is_idle:
                peer.send([frame(self._describe())])
            case _:
                raise ProtocolError(f"a {type(request).__name__} is out of place")

    def _drop(self, peer: Peer) -> None:
        if user := self._peers.pop(peer):
            user.remove(peer)
            self._served -= 1
        self._selector.unregister(peer.socket)
        peer.close()

    # Hubs

    def _hub_for(self, hello: Hello) -> Hub:
        hub = next((each for each in self._hubs.values() if each.suits(hello)), None)
        if hub is None:
            upstream = self._connect(msgspec.structs.asdict(hello.terms))
            hub = Hub(hello.terms, upstream, self._pool, self._wake)
            self._hubs[hub.token] = hub
        return hub

    def _access(self) -> bytes:
        """Return the digest of the credential files, as the relay reads them now.

        A deploy may have replaced the directory in which relative paths begin, so it is entered
        again.
        """
        if self._folder:
            with contextlib.suppress(OSError):
                os.chdir(self._folder)
        return access_digest(self._backend)

    def _describe(self) -> Description:
        hubs = self._hubs.values()
        feeds = [feed.describe() for hub in hubs for feed in hub.feeds.values()]
        workers = sorted({pid for hub in hubs for pid in hub.workers.values()})
        registry = to_bytes(self._registry)
        return Description(now(), Process().pid, registry, self._log_file, workers, feeds)

    def _tidy(self) -> None:
        self._tidy_at = now() + TIDY_EVERY
        if not self._socket.has_the_name:
            raise Unavailable(f"the relay's socket {self._socket.path} was removed or replaced")
        if self._socket.socket not in self._selector.get_map():
            self._selector.register(self._socket.socket, selectors.EVENT_READ)
        for peer, user in list(self._peers.items()):
            if user is None and now() - peer.opened_at > MAX_SILENCE:
                self._drop(peer)
        for token, hub in list(self._hubs.items()):
            if hub.workers:
                self._used_at = now()
            if hub.tidy():
                self._pool.submit(self._hubs.pop(token).close)

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning("%s", trouble)

    def _close(self) -> None:
        """Shut down. The workers are dropped first, so that they find the next relay at once."""
        self._socket.close()
        for peer in list(self._peers):
            self._drop(peer)
        for hub in self._hubs.values():
            hub.close()
        self._scheduler.thread.stop()
        for each in (self._selector, self._wake_reader, self._wake_writer):
            each.close()
