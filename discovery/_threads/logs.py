"""Keeping the application's log handlers off the threads that renew leases and locks."""

import collections
import contextlib
import logging
import threading

from .._model import Unavailable
from .clock import now
from .process import PerProcess
from .streams import may_write
from .thread import is_own_thread, start_thread

log = logging.getLogger("discovery")

PUNCTUAL_THREADS = ("scheduler", "session", "renewal", "election", "registrations")
MAX_BACKLOG = 1000  # beyond this, the oldest records are dropped


class _Backlog:
    """Log records that wait for their handlers. A thread runs for as long as there are any."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._records: collections.deque[logging.LogRecord] = collections.deque(maxlen=MAX_BACKLOG)
        self._lock = threading.Lock()

    def add(self, record: logging.LogRecord) -> None:
        with self._lock:
            self.thread = self.thread or start_thread("log", self._work)
            self._records.append(record)

    def _work(self) -> None:
        try:
            while record := self._next():
                _handle_now(record)
        except BaseException:  # a handler has raised, so the next record starts another thread
            self.thread = None
            raise

    def _next(self) -> logging.LogRecord | None:
        with self._lock:
            if self._records:
                return self._records.popleft()
            self.thread = None
            return None


_backlogs: PerProcess[_Backlog] = PerProcess(lambda parent: _Backlog())


def handle_log_record(record: logging.LogRecord) -> None:
    """The logger's `handle`, which leaves the records of time-critical threads to the `log` thread.

    If a filter did this, the filters before it would see those records twice.
    """
    backlog = _backlogs.get()
    would_overtake = backlog.thread and is_own_thread() and not is_own_thread("log")
    if would_overtake or any(map(is_own_thread, PUNCTUAL_THREADS)):
        with contextlib.suppress(Unavailable):  # with no thread to spare, it is handled here
            backlog.add(record)
            return
    _handle_now(record)


def _handle_now(record: logging.LogRecord) -> None:
    with may_write():
        logging.Logger.handle(log, record)


def await_log(deadline: float) -> None:
    if (thread := _backlogs.get().thread) and thread is not threading.current_thread():
        thread.join(max(0.0, deadline - now()))
