"""Running one registration's check, and turning its results into a verdict: healthy or not."""

import threading
from collections.abc import Callable

import attrs

from .._threads import CallbackPool, Scheduler, jitter, may_write, now
from .check import Check


@attrs.define
class Thresholds:
    """It takes `rise` passes or `fall` failures in a row to change the verdict."""

    rise: int
    fall: int
    healthy: bool | None = None
    """None until there is a verdict."""
    _streak: int = 0

    def adjust(self, rise: int, fall: int) -> None:
        self.rise, self.fall = rise, fall

    def note(self, passed: bool) -> None:
        self._streak = 0 if passed is self.healthy else self._streak + 1
        needed = (1 if self.healthy is None else self.rise) if passed else self.fall
        if self._streak >= needed:
            self.healthy, self._streak = passed, 0


class CheckRunner:
    """Runs a check in the pool, one call at a time, while the scheduler fails overdue calls.

    So a check that hangs costs one thread, and holds up neither heartbeats nor other checks.
    """

    def __init__(
        self,
        check: Check,
        healthy: bool | None,
        scheduler: Scheduler,
        pool: CallbackPool,
        on_verdict: Callable[[], None],
    ) -> None:
        self._check = check
        self.failure: str | None = None
        self._thresholds = Thresholds(check.rise, check.fall, healthy)
        self._stopped = False
        self._scheduler = scheduler
        self._pool = pool
        self._on_verdict = on_verdict
        self._lock = threading.Lock()
        self._overdue_at: float | None = None
        self._queued_at: float | None = None

    @property
    def healthy(self) -> bool | None:
        return self._thresholds.healthy

    def replace(self, check: Check) -> None:
        self._check = check
        self._thresholds.adjust(check.rise, check.fall)

    def start(self) -> None:
        self._queued_at = now()
        self._pool.submit(self._run)
        self._scheduler.after(self._check.timeout, self._count_unstarted)

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        self._queued_at = None
        if self._stopped:
            return
        overdue_at = self._overdue_at = now() + self._check.timeout
        self._scheduler.after(self._check.timeout, self._count_overdue)
        try:
            with may_write():
                result = self._check.probe()
            failure = None if result else f"it returned {result!r}"
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
        with self._lock:
            in_time, self._overdue_at = self._overdue_at == overdue_at, None
        if in_time:  # an overdue call has already been counted as a failure
            self._note(failure)
        self._scheduler.after(jitter(self._check.interval, 0.1), self.start)

    def _count_overdue(self) -> None:
        with self._lock:
            if self._overdue_at is None or self._stopped:
                return
            overdue = now() >= self._overdue_at
            if overdue:
                self._overdue_at += self._check.timeout
            self._scheduler.after(self._overdue_at - now(), self._count_overdue)
        if overdue:
            self._note(f"it did not finish within {self._check.timeout:g} s")

    def _count_unstarted(self) -> None:
        """Count a failure for a check that gets no thread, as for one that hangs."""
        if (queued_at := self._queued_at) is not None and not self._stopped:
            self._scheduler.after(self._check.timeout, self._count_unstarted)
            if (shortage := self._pool.shortage) and now() - queued_at >= self._check.timeout:
                self._note(str(shortage))

    def _note(self, failure: str | None) -> None:
        with self._lock:
            before = self._thresholds.healthy
            self._thresholds.note(failure is None)
            if failure or self._thresholds.healthy:
                self.failure = failure
        if self._thresholds.healthy is not before and not self._stopped:
            self._on_verdict()
