"""Keeping the application's log handlers off the threads that renew leases and locks."""

import collections
import logging
import threading

from .._model import Unavailable
from .clock import now
from .process import PerProcess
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
                log.handle(record)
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


def defer_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that hands the records of time-critical threads to the `log` thread."""
    backlog = _backlogs.get()
    would_overtake = backlog.thread and is_own_thread() and not is_own_thread("log")
    if not (would_overtake or any(map(is_own_thread, PUNCTUAL_THREADS))):
        return True
    try:
        backlog.add(record)
    except Unavailable:  # no thread can start, so handle the record here or it would be lost
        return True
    return False


def await_log(deadline: float) -> None:
    if (thread := _backlogs.get().thread) and thread is not threading.current_thread():
        thread.join(max(0.0, deadline - now()))
