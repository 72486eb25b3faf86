"""Keeping retries from multiplying the load on a service that fails everywhere."""

import logging
import math
import threading

from .._threads import now

log = logging.getLogger("discovery")

PER_CALL = 0.2
MOST = 100.0
RESERVE, RESERVE_PER_SECOND = 10.0, 2.0  # for a caller that makes few calls
QUIET = 60.0  # seconds without a refusal, after which the next one is logged again


class RetryBudget:
    """Each call earns a fifth of a retry, and time refills a small reserve."""

    def __init__(self, subject: object) -> None:
        self._subject = subject
        self._lock = threading.Lock()
        self._balance = 0.0
        self._calls = 0
        self._filled_at = self._refused_at = -math.inf

    def take(self, calls: int) -> bool:
        """Take one retry if the budget has one. `calls` is the number of first attempts so far."""
        with self._lock:
            moment, new_calls = now(), max(0, calls - self._calls)
            refilled = self._balance + RESERVE_PER_SECOND * (moment - self._filled_at)
            balance = max(self._balance, min(refilled, RESERVE)) + PER_CALL * new_calls
            self._balance = min(balance, MOST)
            self._calls, self._filled_at = self._calls + new_calls, moment
            if self._balance >= 1:
                self._balance -= 1
                return True
            is_news, self._refused_at = moment - self._refused_at > QUIET, moment
        if is_news:
            log.warning("%s: so many calls fail that not all of them are retried", self._subject)
        return False
