"""Returning to an endpoint that the URL prefers, once it has recovered."""

import contextlib
import logging
import math
import threading

from .._config import Endpoint
from .._threads import CallbackPool, Scheduler, jitter, now
from ..backend import Backend
from .failover import Admission, Failover

log = logging.getLogger("discovery")

RELAPSE_TTLS = 10  # an endpoint that fails again within so many `ttl` had not recovered
MAX_PAUSE_TTLS = 64


class Failback:
    """Owns a `Failover`, and moves it back to an earlier endpoint of the URL when that recovers.

    The endpoint must answer two pings in a row. The pings are half to one `ttl` apart, at random,
    so a fleet does not return all at once. That pause doubles whenever a return does not last.
    """

    def __init__(
        self, backend: Backend, admission: Admission, scheduler: Scheduler, pool: CallbackPool
    ) -> None:
        self.failover = Failover(backend, admission, self._moved)
        self._ttl = self._pause = backend.settings.ttl
        self._scheduler = scheduler
        self._pool = pool
        self._looking = threading.Lock()
        self._answered: Endpoint | None = None
        self._returned_at = -math.inf
        self._look_at = math.inf

    def _moved(self) -> None:
        if self._returned_at > -math.inf:
            relapsed = now() - self._returned_at < RELAPSE_TTLS * self._ttl
            longer = min(2 * self._pause, MAX_PAUSE_TTLS * self._ttl)
            self._pause = longer if relapsed else self._ttl
            self._returned_at = -math.inf
        self._answered = None
        self._look_later()

    def _look_later(self) -> None:
        # A client that only writes keys has no thread, and gets none for this.
        if self.failover.preferred and not self.failover.closed:
            self._look_at = now() + jitter(self._pause, spread=0.5)
            self._scheduler.after(self._look_at - now(), self._look_when_due, start=False)

    def _look_when_due(self) -> None:
        if (left := self._look_at - now()) > 0:
            self._scheduler.after(left, self._look_when_due)
        else:
            self._pool.submit(self._look)

    def _look(self) -> None:
        if self._looking.acquire(blocking=False):
            try:
                self._answered = next(filter(self._try, self.failover.preferred), None)
            finally:
                self._looking.release()
            self._look_later()

    def _try(self, endpoint: Endpoint) -> bool:
        with contextlib.suppress(Exception), self.failover.direct(endpoint) as link:
            link.connection.ping()
            if endpoint == self._answered:
                log.info("returning to %s, which has recovered", endpoint)
                self._returned_at = now()
                self.failover.return_to(link)
            return True
        return False
