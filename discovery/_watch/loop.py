"""A watch's thread: it follows a source, and after each error reports that and backs off."""

import abc
import math
import traceback
from collections.abc import Callable
from typing import Any

from .._model import HistoryGone, Overloaded, Unavailable, as_discovery_error
from .._threads import MAX_DELAY, Backoff, StepThread, jitter, now
from .state import Failed
from .store import Store


class Source(abc.ABC):
    """Where a store's events come from. The watch's thread calls `follow` and `step_aside`."""

    @abc.abstractmethod
    def follow(self, is_over: Callable[[], bool]) -> float:
        """Apply events to the store until `is_over()`. Return the seconds until the next call."""

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Make a running `follow` check `is_over()` soon, and return if it is true."""

    def step_aside(self) -> None:  # noqa: B027
        """Prepare for another source to write to the store."""

    def close(self) -> None:
        self.interrupt()


class WatchLoop:
    def __init__(self, name: str, source: Source, store: Store[Any], backoff: Backoff) -> None:
        self.source = source
        self.thread = StepThread(name, self._step)
        self._store = store
        self._backoff = backoff
        self._not_before = -math.inf

    def registry_answered(self) -> None:
        """End a backoff that only waits for the registry to come back."""
        self.thread.wake()

    def retry(self) -> None:
        """End any backoff."""
        self._not_before = -math.inf
        self.thread.wake()

    def stop(self) -> None:
        self.thread.stop()
        self.source.close()

    def _step(self) -> float:
        if (started := now()) < self._not_before:
            return self._not_before - started
        try:
            try:
                return self.source.follow(lambda: self.thread.stopped)
            finally:
                if self._store.state.proven_at >= started:
                    self._backoff.succeeded(started)
        except Exception as exception:
            return 0.0 if self.thread.stopped else self._back_off(exception)

    def _back_off(self, exception: Exception) -> float:
        error, delay = as_discovery_error(exception), self._backoff.failed(now())
        traceback.clear_frames(exception.__traceback__)  # or the status keeps the read data alive
        if isinstance(error, Overloaded) and error.retry_after:
            delay = jitter(2 * min(error.retry_after, MAX_DELAY), spread=0.5)
        if isinstance(error, Overloaded) or not isinstance(error, Unavailable | HistoryGone):
            # `registry_answered` must not cut this short: the registry was answering all along.
            self._not_before = now() + delay
        self._store.apply(Failed(error))
        return delay
