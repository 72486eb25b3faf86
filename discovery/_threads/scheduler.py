"""Timers that fire on time, whatever the network and the application are doing."""

import threading
from collections.abc import Callable

from .clock import now
from .thread import StepThread

Task = Callable[[], None]


class Scheduler:
    """Runs the library's own short tasks. A task never blocks and never calls user code."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[Task, float] = {}  # one slot per task bounds the queue
        self._next = float("inf")
        self.thread = StepThread("scheduler", self._step)

    def after(self, seconds: float, task: Task) -> None:
        """Run `task` in `seconds`, or earlier if it is already due earlier."""
        when = now() + seconds
        with self._lock:
            self._due[task] = min(when, self._due.get(task, when))
            sooner = when < self._next
            if sooner:
                self._next = when
        if sooner:
            self.thread.start()
            self.thread.wake()

    def _step(self) -> float | None:
        moment = now()
        with self._lock:
            tasks = [task for task, when in self._due.items() if when <= moment]
            for task in tasks:
                del self._due[task]
        for task in tasks:
            task()
        with self._lock:
            self._next = min(self._due.values(), default=float("inf"))
            return max(0.0, self._next - now()) if self._due else None
