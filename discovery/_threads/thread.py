"""The loop that all of the library's long-lived threads run."""

import logging
import threading
from collections.abc import Callable

from .._model import Unavailable
from .clock import now
from .condition import Condition
from .process import Process, warn_if_uwsgi_may_hang

log = logging.getLogger("discovery")

AFTER_FAILURE = 1.0  # seconds until a step or a task that raised is run again
PREFIX = "discovery-"


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a named daemon thread. Raise `Unavailable` if the process cannot have another."""
    warn_if_uwsgi_may_hang()
    thread = threading.Thread(target=target, name=PREFIX + name, daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise Unavailable(
            f"cannot start the thread {thread.name!r} ({error}). Check this process's limits on"
            " threads and memory."
        ) from None
    return thread


def is_own_thread(name: str = "") -> bool:
    """Whether the caller runs on one of the library's threads, as a listener does."""
    return threading.current_thread().name.startswith(PREFIX + name)


class StepThread:
    """A named daemon thread that calls `step`, sleeps as long as it says, and calls it again.

    `step` returns seconds, or None to sleep until woken. `finish` runs last, on the thread.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        finish: Callable[[], None] = lambda: None,
    ) -> None:
        self._name = name
        self._step = step
        self._finish = finish
        self._process = Process()
        self._woken = self._stopped = False
        self._changed = Condition()  # unlike an Event, safe to re-enter from a signal
        self._started = False
        self._thread: threading.Thread | None = None

    @property
    def stopped(self) -> bool:
        return self._stopped or self._process.inherited

    @property
    def started(self) -> bool:
        return self._started

    def start(self) -> None:
        """Start the thread, unless it runs already or was stopped. Raises `Unavailable`."""
        with self._changed:
            if not self._started and not self.stopped:
                self._started = True  # first, because a signal handler may call this again
                try:
                    self._thread = start_thread(self._name, self._run)
                except Unavailable:
                    self._started = False
                    raise

    def wake(self) -> None:
        """End the current sleep between steps. If a step is running, skip the sleep after it."""
        with self._changed:
            self._woken = True
            self._changed.notify()

    def pause(self, seconds: float) -> None:
        """Sleep inside a step. Only `stop` cuts this short."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped, seconds)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def join(self, deadline: float) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, deadline - now()))

    def _run(self) -> None:
        while not self.stopped:
            self._woken = False
            try:
                delay = self._step()
            except Exception:
                log.exception("%s failed, and will carry on", threading.current_thread().name)
                self.pause(AFTER_FAILURE)
            else:
                with self._changed:
                    self._changed.wait_for(lambda: self._woken or self._stopped, delay)
        self._process.park_if_inherited()
        self._finish()
