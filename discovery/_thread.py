"""The one shape that all long-lived threads have."""

import logging
import threading
from collections.abc import Callable

from ._clock import now
from ._process import current_pid

log = logging.getLogger("discovery")


def park_if_inherited(pid: int) -> None:
    """Under gevent a "thread" lives on in a forked child. It must do nothing there, and must not
    end either: `threading` has forgotten it, and would raise.
    """
    if current_pid() != pid:
        threading.Event().wait()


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
        self._step = step
        self._finish = finish
        self._pid = current_pid()
        self._woken = self._stopped = False
        self._changed = threading.Condition()  # unlike an Event, safe to re-enter from a signal
        self._thread = threading.Thread(target=self._run, name=f"discovery-{name}", daemon=True)

    @property
    def stopped(self) -> bool:
        return self._stopped or current_pid() != self._pid

    @property
    def started(self) -> bool:
        return self._thread.ident is not None

    def start(self) -> None:
        """Start the thread, unless it runs already or was stopped."""
        with self._changed:
            if not self.started and not self.stopped:
                self._thread.start()

    def wake(self) -> None:
        """Cut the current sleep short, or else the next one."""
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
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, deadline - now()))

    def _run(self) -> None:
        while not self.stopped:
            self._woken = False
            try:
                delay = self._step()
            except Exception:
                log.exception("%s failed, and will carry on", self._thread.name)
                self.pause(1.0)
            else:
                with self._changed:
                    self._changed.wait_for(lambda: self._woken or self._stopped, delay)
        park_if_inherited(self._pid)
        self._finish()
