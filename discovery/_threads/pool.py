"""Threads for work that may block: state listeners, health checks and the disk cache."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from .._model import Unavailable
from .clock import now
from .process import Process
from .scheduler import Scheduler, Task
from .streams import may_write
from .thread import AFTER_FAILURE, start_thread

log = logging.getLogger("discovery")
T = TypeVar("T")

MAX_STALL = 0.05
MAX_WAIT = 1.0
MAX_THREADS = 1024  # each task that hangs holds one thread


def call_listener(listener: Callable[[T], object], argument: T) -> None:
    try:
        with may_write():
            listener(argument)
    except BaseException:  # sys.exit() in a listener must not end the thread that it runs on
        log.exception("the listener %r raised", listener)


class CallbackPool:
    """Runs tasks that may block for ever, without letting a blocked task hold up the others.

    It has no thread while idle and one while tasks are quick. It adds another whenever the
    queue has stood still for `MAX_STALL` seconds, or its head has waited for `MAX_WAIT`. A task is
    queued at most once, which bounds the queue. If no thread can be started, the tasks wait.
    """

    def __init__(self, scheduler: Scheduler, name: str = "callback") -> None:
        self.shortage: Unavailable | None = None
        """Why the last thread that was needed could not be started."""
        self._name = name
        self._scheduler = scheduler
        self._process = Process()
        self._lock = threading.RLock()
        self._waiting: dict[Task, float] = {}
        self._threads: set[threading.Thread] = set()
        self._last_taken = 0.0

    def submit(self, task: Task) -> None:
        with self._lock:
            self._waiting.setdefault(task, now())
            idle = not self._threads
        if idle:
            self._grow()
        else:
            self._scheduler.after(MAX_STALL, self._grow)

    def join(self, deadline: float) -> None:
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(0.0, deadline - now()))

    def _grow(self) -> None:
        with self._lock:
            was_short = self.shortage is not None
            if not self._waiting:
                self.shortage = None
                return
            waited = now() - next(iter(self._waiting.values()))
            stuck = min(waited, now() - self._last_taken) >= MAX_STALL or waited >= MAX_WAIT
            if not self._threads or (stuck and len(self._threads) < MAX_THREADS):
                try:
                    self._threads.add(start_thread(self._name, self._work))
                    self._last_taken, self.shortage = now(), None
                except Unavailable as error:
                    self.shortage = error
        self._scheduler.after(MAX_STALL, self._grow)
        if self.shortage and not was_short:
            log.warning("%s work has to wait: %s", self._name, self.shortage)

    def _work(self) -> None:
        while True:
            self._process.park_if_inherited()
            with self._lock:
                if not self._waiting:
                    self._threads.discard(threading.current_thread())
                    return
                task = next(iter(self._waiting))
                del self._waiting[task]
                self._last_taken = now()
            try:
                task()
            except Exception:
                log.exception("the task %r failed, and will be run again", task)
                self._scheduler.after(AFTER_FAILURE, functools.partial(self.submit, task))
