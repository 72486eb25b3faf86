"""How long a reply may take."""

import time

from .errors import TimedOut

MAX_PATIENCE = 60.0
MIN_RATE = 10_000  # bytes per second: a reply that comes more slowly runs out of time


class Deadline:
    """The time limit for a reply, which is extended while data keeps arriving fast enough."""

    def __init__(self, timeout: float, wait: float = 0.0) -> None:
        """The server may stay silent for `wait` + `timeout` at first, and then for `timeout`."""
        start = time.monotonic() + wait
        self._timeout = timeout
        self._silent_until = start + timeout
        self._ends_at = start + min(6 * timeout, max(timeout, MAX_PATIENCE))

    @property
    def left(self) -> float:
        return max(0.0, min(self._silent_until, self._ends_at) - time.monotonic())

    def note_progress(self, size: int) -> None:
        self._silent_until = time.monotonic() + self._timeout
        self._ends_at += size / MIN_RATE

    def check(self) -> None:
        if not self.left:
            raise TimedOut
