"""The state that a watch's thread shares with the freshness checker."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

from .._connection import Link
from .._model import DiscoveryError
from ..backend import Position, Stream, Target
from .store import Store


class Follower:
    """A watch's use of one connection: its current stream, and the audits between streams."""

    def __init__(self, target: Target, store: Store[Any], link: Link) -> None:
        self.target = target
        self.store = store
        self.link = link
        self.stream: Stream | None = None
        """None during an audit."""
        self.interrupt_at = math.inf
        self.wants_audit = False
        """Whether a proof asks for an audit after the stream's next batch."""
        self.ended = False
        self.reason: DiscoveryError | None = None
        self._auditing = False
        self._last_stream: Stream | None = None
        """Keeps the stream referenced in an audit, or a backend might forget the target."""
        self._lock = threading.RLock()

    @property
    def position(self) -> Position:
        position = self.store.state.position
        assert position is not None
        return position

    @property
    def is_busy(self) -> bool:
        """Whether the watch is receiving, auditing or delivering a batch, and so is not stalled."""
        stream, listeners = self.stream, self.store.listeners
        receiving = stream is not None and stream.is_receiving()
        return receiving or self._auditing or listeners.busy_since is not None

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        """Wrap the audit that a proof has asked for. The stream stays open during it."""
        self._auditing, self.wants_audit = True, False
        try:
            yield
        finally:
            self._auditing = False

    def follow(self, stream: Stream, interrupt_at: float) -> None:
        with self._lock:
            if not self.ended:
                self.stream = self._last_stream = stream
                self.interrupt_at = interrupt_at

    def interrupt_by(self, when: float) -> None:
        with self._lock:
            if self.stream is not None:
                self.interrupt_at = min(when, self.interrupt_at)

    def interrupt(self) -> None:
        """Close the stream. Unless the follower has ended too, the watch audits and goes on."""
        with self._lock:
            stream, self.stream, self.interrupt_at = self.stream, None, math.inf
        if stream is not None:
            stream.close()

    def end(self, reason: DiscoveryError | None) -> None:
        """Make the watch recover from `reason`. A proof that is under way no longer counts."""
        with self._lock:
            if not self.ended:
                self.reason, self.ended, self._last_stream = reason, True, None
        self.interrupt()
