"""Reports changes of state to the log and to state listeners."""

import collections
import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .._model import SessionStatus, State, Status, explain
from .pool import CallbackPool, call_listener
from .scheduler import Scheduler

log = logging.getLogger("discovery")
S = TypeVar("S", Status, SessionStatus)
T = TypeVar("T")

MAX_BACKLOG = 64


class StateListener(Generic[T]):
    """A listener and its queue of statuses. If the listener blocks, the oldest are dropped."""

    def __init__(self, listener: Callable[[T], object], told: object = None) -> None:
        self._listener = listener
        self._told = told
        self._cancelled = False
        self._backlog: collections.deque[T] = collections.deque(maxlen=MAX_BACKLOG)
        self._busy = threading.Lock()

    def tell(self, state: object, status: T, pool: CallbackPool) -> None:
        """Queue a call with `status`, unless `state` is the one that the listener was last told."""
        if state != self._told:
            self._told = state
            self._backlog.append(status)
            pool.submit(self._drain)

    def cancel(self) -> None:
        self._cancelled = True

    def copy(self) -> "StateListener[T]":
        return StateListener(self._listener, self._told)

    def _drain(self) -> None:
        while self._backlog and self._busy.acquire(blocking=False):
            try:
                while self._backlog:
                    status = self._backlog.popleft()
                    if not self._cancelled:
                        call_listener(self._listener, status)
            finally:
                self._busy.release()


class StateNotifier(Generic[S]):
    """Notices each change of state, including LIVE running out because nothing happened.

    The scheduler checks the state when it is due to run out, so neither a frozen server nor a
    blocked listener can delay the report.
    """

    def __init__(
        self,
        subject: str | None,
        status: Callable[[], S],
        ttl: float,
        scheduler: Scheduler,
        pool: CallbackPool,
        lock: threading.Condition,
    ) -> None:
        """`lock` must be the one that `status` takes, if any, so that two locks never nest.

        Without a `subject`, nothing is logged.
        """
        self._subject = subject
        self._status: Callable[[], S] = status
        self._ttl = ttl
        self._scheduler = scheduler
        self._pool = pool
        self._lock = lock
        self._state = State.STARTING
        self._listeners: dict[object, StateListener[S]] = {}

    def add(self, token: object, listener: Callable[[S], object]) -> None:
        with self._lock:
            self._listeners[token] = StateListener(listener)
        self.check()

    def inherit(self, parent: "StateNotifier[S]") -> None:
        """After a fork, each listener goes on from the state that it last heard of."""
        self._listeners = parent.copy_listeners()

    def copy_listeners(self) -> dict[object, StateListener[S]]:
        """This takes no lock, because a forked child calls it on its parent's notifier."""
        return {token: each.copy() for token, each in list(self._listeners.items())}

    def remove(self, token: object) -> None:
        with self._lock:
            if listener := self._listeners.pop(token, None):
                listener.cancel()

    def clear(self) -> None:
        for token in list(self._listeners):
            self.remove(token)

    def check(self) -> None:
        """Report the current state if it has changed. Never blocks, and calls no user code."""
        with self._lock:
            status = self._status()
            changed, self._state = status.state is not self._state, status.state
            for listener in self._listeners.values():
                listener.tell(status.state, status, self._pool)
        if status.state is State.LIVE:
            self._scheduler.after(self._ttl - status.age, self.check)
        elif status.state is State.CLOSED:
            self._scheduler.cancel(self.check)
        if changed and self._subject and status.state is State.STALE:
            log.warning("%s is stale: %s", self._subject, explain(status.last_error))
        elif changed and self._subject:
            log.info("%s is %s", self._subject, status.state.value)
