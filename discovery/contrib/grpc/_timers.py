"""One thread for all of a channel's futures that wait for a connection."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger("discovery")


class Timers:
    """Runs delayed tasks, one for each waiting call, on a thread that ends when none is left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tasks: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._is_running = False

    def after(self, seconds: float, task: Callable[[], None]) -> None:
        """Run `task` after `seconds`. Raises `RuntimeError` if no thread can be started."""
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name="discovery-grpc-wait", daemon=True).start()
                self._is_running = True
            heapq.heappush(self._tasks, (time.monotonic() + seconds, next(self._numbers), task))
            self._changed.notify()

    def _run(self) -> None:
        while task := self._next():
            try:
                task()
            except Exception:
                log.exception("could not resume a gRPC call that was waiting for a connection")

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while self._tasks and (left := self._tasks[0][0] - time.monotonic()) > 0:
                self._changed.wait(left)
            self._is_running = bool(self._tasks)
            return heapq.heappop(self._tasks)[-1] if self._tasks else None
