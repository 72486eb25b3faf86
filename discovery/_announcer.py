"""Telling the log and the state listeners that a state has changed."""

import collections
import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ._callbacks import CallbackPool, call_listener
from ._errors import explain
from ._status import SessionStatus, State, Status
from ._timer import Timer

log = logging.getLogger("discovery")
S = TypeVar("S", Status, SessionStatus)

MAX_BACKLOG = 64


class StateListener(Generic[S]):
    """One listener and the states it has yet to hear. If it blocks, the oldest are dropped."""

    def __init__(self, listener: Callable[[S], object]) -> None:
        self.listener: Callable[[S], object] = listener
        self.told: State | None = None
        self.cancelled = False
        self._backlog: collections.deque[S] = collections.deque(maxlen=MAX_BACKLOG)
        self._busy = threading.Lock()

    def tell(self, status: S, pool: CallbackPool) -> None:
        if status.state is not self.told:
            self.told = status.state
            self._backlog.append(status)
            pool.submit(self._drain)

    def _drain(self) -> None:
        while self._backlog and self._busy.acquire(blocking=False):
            try:
                while self._backlog:
                    status = self._backlog.popleft()
                    if not self.cancelled:
                        call_listener(self.listener, status)
            finally:
                self._busy.release()


class Announcer(Generic[S]):
    """Notices changes of state, including the one that is caused by nothing happening.

    It looks from the timer thread when a LIVE state is due to run out, so a frozen server or a
    blocked listener cannot delay the news.
    """

    def __init__(
        self,
        subject: str,
        status: Callable[[], S],
        ttl: float,
        timer: Timer,
        pool: CallbackPool,
        lock: threading.Condition,
    ) -> None:
        """`lock` is the one that `status` takes, if any, so that there is no order to get wrong."""
        self._subject = subject
        self._status: Callable[[], S] = status
        self._ttl = ttl
        self._timer = timer
        self._pool = pool
        self._lock = lock
        self._state = State.STARTING
        self.listeners: dict[object, StateListener[S]] = {}

    def add(self, token: object, listener: Callable[[S], object]) -> None:
        with self._lock:
            self.listeners[token] = StateListener(listener)
        self.look()

    def inherit(self, parent: "Announcer[S]") -> None:
        for token, theirs in list(parent.listeners.items()):
            self.listeners[token] = StateListener(theirs.listener)
            self.listeners[token].told = theirs.told

    def remove(self, token: object) -> None:
        with self._lock:
            if listener := self.listeners.pop(token, None):
                listener.cancelled = True

    def look(self) -> None:
        """Announce the current state if it is news. Never blocks, and calls no user code."""
        with self._lock:
            status = self._status()
            changed, self._state = status.state is not self._state, status.state
            for listener in self.listeners.values():
                listener.tell(status, self._pool)
        if status.state is State.LIVE:
            self._timer.after(self._ttl - status.age, self.look)
        if changed and status.state is State.STALE:
            log.warning("%s is stale: %s", self._subject, explain(status.last_error))
        elif changed:
            log.info("%s is %s", self._subject, status.state.value)
