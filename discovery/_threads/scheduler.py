"""Timers that fire on time, whatever the network and the application are doing."""

import contextlib
import logging
import threading
from collections.abc import Callable

from .._model import Unavailable
from .clock import now
from .thread import AFTER_FAILURE, StepThread

log = logging.getLogger("discovery")

Task = Callable[[], None]

RELAUNCH = 0.05


class Scheduler:
    """Runs the library's own short tasks. A task never blocks and never calls user code.

    Its thread is the first that a client starts, because it keeps trying to start the others
    while the process is short of threads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[Task, float] = {}  # one slot per task bounds the queue
        self._next = float("inf")
        self._unstarted: set[StepThread] = set()
        self.thread = StepThread("scheduler", self._step)

    def after(self, seconds: float, task: Task, *, start: bool = True) -> None:
        """Run `task` in `seconds`, or earlier if it is already due earlier.

        Without `start`, the task waits until something else has started the thread.
        """
        when = now() + seconds
        with self._lock:
            self._due[task] = min(when, self._due.get(task, when))
            sooner = when < self._next
            if sooner:
                self._next = when
        if start and not self.thread.started:
            with contextlib.suppress(Unavailable):  # the task waits for a later call to start it
                self.thread.start()
        if sooner:
            self.thread.wake()

    def cancel(self, task: Task) -> None:
        """Drop a task, so that it does not run and does not keep what it refers to alive."""
        with self._lock:
            self._due.pop(task, None)

    def launch(self, thread: StepThread) -> Unavailable | None:
        """Start a thread now. If that fails, return why, and start it as soon as possible."""
        try:
            thread.start()
        except Unavailable as error:
            with self._lock:
                self._unstarted.add(thread)
            self.after(RELAUNCH, self._relaunch)
            return error
        return None

    def _relaunch(self) -> None:
        with self._lock:
            threads, self._unstarted = self._unstarted, set()
        for thread in threads:
            self.launch(thread)

    def _step(self) -> float | None:
        moment = now()
        with self._lock:
            tasks = [task for task, when in self._due.items() if when <= moment]
            for task in tasks:
                del self._due[task]
        for task in tasks:
            try:
                task()
            except Exception:
                log.exception("the task %r failed, and will be run again", task)
                self.after(AFTER_FAILURE, task)
        with self._lock:
            self._next = min(self._due.values(), default=float("inf"))
            return max(0.0, self._next - now()) if self._due else None
