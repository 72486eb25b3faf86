"""What a watch's thread and the freshness checker share."""

import math
import threading
from typing import Any

from .._connection import Link
from .._model import DiscoveryError
from ..backend import Position, Stream, Target
from .store import Store


class Follower:
    """A watch, for as long as it follows one link: its streams, and the audits between them."""

    def __init__(self, target: Target, store: Store[Any], link: Link) -> None:
        self.target = target
        self.store = store
        self.link = link
        self.stream: Stream | None = None
        """None during an audit."""
        self.interrupt_at = math.inf
        self.ended = False
        self.reason: DiscoveryError | None = None
        self._lock = threading.RLock()

    @property
    def position(self) -> Position:
        assert self.store.position is not None
        return self.store.position

    def follow(self, stream: Stream, interrupt_at: float) -> None:
        with self._lock:
            if not self.ended:
                self.stream, self.interrupt_at = stream, interrupt_at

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
                self.reason, self.ended = reason, True
        self.interrupt()
