"""Running one registration's check, and turning its results into a verdict."""

import threading
from collections.abc import Callable

import attrs

from ._backoff import jitter
from ._callbacks import CallbackPool
from ._check import Check
from ._clock import now
from ._timer import Timer


@attrs.define
class Thresholds:
    rise: int
    fall: int
    healthy: bool | None = None
    """None until there is a verdict."""
    _streak: int = 0

    def note(self, passed: bool) -> None:
        self._streak = 0 if passed is self.healthy else self._streak + 1
        needed = (1 if self.healthy is None else self.rise) if passed else self.fall
        if self._streak >= needed:
            self.healthy, self._streak = passed, 0


class Gate:
    """The check runs in the pool, one call at a time, and the timer counts a slow call's failures.

    So a check that hangs costs one thread, and holds up neither heartbeats nor other checks.
    """

    def __init__(
        self,
        check: Check,
        healthy: bool | None,
        timer: Timer,
        pool: CallbackPool,
        on_verdict: Callable[[], None],
    ) -> None:
        self.check = check
        self.failure: str | None = None
        self.thresholds = Thresholds(check.rise, check.fall, healthy)
        self.stopped = False
        self._timer = timer
        self._pool = pool
        self._on_verdict = on_verdict
        self._lock = threading.Lock()
        self._overdue_at: float | None = None

    def replace(self, check: Check) -> None:
        self.check, self.thresholds.rise, self.thresholds.fall = check, check.rise, check.fall

    def start(self) -> None:
        self._pool.submit(self._run)

    def _run(self) -> None:
        if self.stopped:
            return
        overdue_at = self._overdue_at = now() + self.check.timeout
        self._timer.after(self.check.timeout, self._look)
        try:
            result = self.check.probe()
            failure = None if result else f"it returned {result!r}"
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
        with self._lock:
            in_time, self._overdue_at = self._overdue_at == overdue_at, None
        if in_time:  # or else the timer has counted it
            self._note(failure)
        self._timer.after(jitter(self.check.interval, 0.1), self.start)

    def _look(self) -> None:
        with self._lock:
            if self._overdue_at is None or self.stopped:
                return
            overdue = now() >= self._overdue_at
            if overdue:
                self._overdue_at += self.check.timeout
            self._timer.after(self._overdue_at - now(), self._look)
        if overdue:
            self._note(f"it did not finish within {self.check.timeout:g} s")

    def _note(self, failure: str | None) -> None:
        with self._lock:
            before = self.thresholds.healthy
            self.thresholds.note(failure is None)
            if failure or self.thresholds.healthy:
                self.failure = failure
        if self.thresholds.healthy is not before and not self.stopped:
            self._on_verdict()
