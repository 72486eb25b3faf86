"""A client's claims in one process: renewing those that are held, and leaving nothing behind."""

import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable

from .._connection import Failover
from .._model import (
    AccessDenied,
    DiscoveryError,
    Prefix,
    Refused,
    Settings,
    Unavailable,
    as_discovery_error,
    client_closed,
)
from .._threads import CallbackPool, Scheduler, StepThread, now
from .claim import Claim
from .tenure import MAX_TTL, valid_until

log = logging.getLogger("discovery")

RETRY = 0.1
SPARE_FOR = 1.0  # a released lock's session is kept so long, for one that is taken again at once
LEAVE_FOR = 3  # so many `ttl`. By then a session that could not be ended has expired.


class LockKeeper:
    """A held lock has no thread: the scheduler says when a request is due, and the pool acts."""

    def __init__(
        self, settings: Settings, failover: Failover, scheduler: Scheduler, pool: CallbackPool
    ) -> None:
        self.ttl = min(settings.ttl, MAX_TTL)
        self.failover = failover
        self.scheduler = scheduler
        self.pool = pool
        self.closed = False
        self._threads: weakref.WeakSet[StepThread] = weakref.WeakSet()  # of elections
        self._changed = threading.Condition()
        self._claims: dict[Claim, Callable[[], None]] = {}  # each with its `on_change`
        self._tasks: dict[Claim, tuple[float, Callable[[Claim], None]]] = {}
        self._leaving: dict[Claim, float] = {}  # when to stop trying to end each session
        self._spares: dict[str, Claim] = {}  # released claims whose session can be used again

    def claim(
        self, name: str, value: bytes | None, on_change: Callable[[], None] = lambda: None
    ) -> Claim:
        """Raises `Unavailable` if the process can have no thread, and so could renew nothing."""
        with self._changed:
            if self.closed:
                raise client_closed()
            self.scheduler.thread.start()
            spare = None if value is None else self._spares.pop(name, None)
            tenure = None
            if spare and self._tasks.pop(spare, None):
                self._leaving.pop(spare)
                tenure = spare.tenure
            claim = Claim(name, value, self.ttl, tenure)
            self._claims[claim] = on_change
            return claim

    def claims(self) -> list[Claim]:
        with self._changed:
            return list(self._claims)

    def add_thread(self, thread: StepThread) -> None:
        with self._changed:
            self._threads.add(thread)

    def all_threads(self) -> list[StepThread]:
        with self._changed:
            return list(self._threads)

    def refresh(self, claim: Claim) -> None:
        try:
            self.failover.ask(claim.refresh, give_up=lambda: claim.tenure.ended)
        except Exception as exception:
            error = as_discovery_error(exception)
            raise error from error.__cause__

    def wait(self, claim: Claim, target: Prefix, until: float) -> None:
        with self.failover.use() as link:
            claim.wait(link.connection, target, until, lambda: self._tick_at(claim.interrupt_at))

    def keep(self, claim: Claim) -> None:
        """Renew it from now on."""
        self._plan(claim, claim.due_at, self._renew)

    def leave(self, claim: Claim, reason: str, *, wait: bool) -> str | None:
        """End it here at once, and in the registry as soon as that answers.

        Return why it had ended before, if it had. Then the registry is not waited for.
        """
        with self._changed:
            # Only the first call acts, since the session may go on to another claim.
            first = self._claims.pop(claim, None) is not None
        lost = claim.end(reason).ended
        if not (first and claim.tenure.session):
            return lost
        with self._changed:
            self._tasks.pop(claim, None)
            self._leaving[claim] = now() + LEAVE_FOR * self.ttl
        had_its_key = None
        if wait and not lost:
            with contextlib.suppress(Exception), self.failover.use() as link:
                had_its_key = link.connection.leave_lock(claim.name, claim.tenure.session)
        with self._changed:
            if had_its_key and not (claim.is_in_doubt or self.closed):
                self._spares[claim.name] = claim
                self._plan(claim, now() + SPARE_FOR, self._clean_up)
                return None
        self.pool.submit(functools.partial(self._clean_up, claim))
        return lost or ("it was deleted or revoked" if had_its_key is False else None)

    def close(self) -> None:
        """End all claims. `await_leaving` then waits for the registry."""
        with self._changed:
            self.closed, claims = True, dict(self._claims)
            waiting = [claim for claim in self._leaving if self._tasks.pop(claim, None)]
        for thread in self.all_threads():
            thread.stop()
        for claim in waiting:
            self.pool.submit(functools.partial(self._clean_up, claim))
        for claim, on_change in claims.items():
            self.leave(claim, "the client was closed", wait=False)
            on_change()

    def await_leaving(self, deadline: float) -> None:
        if self.pool.shortage:  # as at the exit of Python 3.12, which then starts no thread
            self.scheduler.after(deadline - now(), self.failover.close)
            for claim in list(self._leaving):
                self._clean_up(claim)
        with self._changed:
            self._changed.wait_for(lambda: not self._leaving, max(0.0, deadline - now()))

    def await_gone(self, claim: Claim, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: claim not in self._leaving, max(0.0, deadline - now()))

    def hurry(self) -> None:
        for claim in self.claims():
            claim.hurry()
        with self._changed:
            self._tasks = {claim: (0.0, task) for claim, (_, task) in self._tasks.items()}
        if self._tasks:
            self._tick_at(0.0)

    def backdate(self, seconds: float) -> None:
        with self._changed:
            claims = dict(self._claims)
        for claim, on_change in claims.items():
            claim.backdate(seconds)
            on_change()

    def _renew(self, claim: Claim) -> None:
        try:
            if not claim.tenure.ended:
                self.refresh(claim)
            next_at = claim.due_at
        except DiscoveryError:
            next_at = min(now() + RETRY, valid_until(claim.tenure, self.ttl))
        if not (reason := claim.tenure.ended):
            self._plan(claim, next_at, self._renew)
        elif claim in self.claims():
            log.warning("the lock %r is lost: %s", claim.name, reason)
            self.leave(claim, reason, wait=False)

    def _clean_up(self, claim: Claim) -> None:
        """Leave the lock and end the session, which also fails any write still on its way."""
        try:
            with self.failover.use() as link:
                with contextlib.suppress(AccessDenied, Refused):
                    link.connection.leave_lock(claim.name, claim.tenure.session)
                link.connection.close_session(claim.tenure.session)
        except Exception as error:
            retrying = isinstance(as_discovery_error(error), Unavailable)
            if retrying and now() < self._leaving.get(claim, -math.inf):
                with self._changed:
                    self._forget_spare(claim)
                    self._plan(claim, now() + RETRY, self._clean_up)
                return
        with self._changed:
            self._forget_spare(claim)
            self._leaving.pop(claim, None)
            self._changed.notify_all()

    def _forget_spare(self, claim: Claim) -> None:
        if self._spares.get(claim.name) is claim:
            del self._spares[claim.name]

    def _plan(self, claim: Claim, when: float, task: Callable[[Claim], None]) -> None:
        with self._changed:
            if task == self._renew and claim not in self._claims:  # it has just been released
                return
            self._tasks[claim] = when, task
        self._tick_at(when)

    def _tick_at(self, when: float) -> None:
        """All claims share one timer, however quickly locks come and go."""
        if when < math.inf:
            self.scheduler.after(max(0.0, when - now()), self._tick)

    def _tick(self) -> None:
        moment = now()
        with self._changed:
            due = {claim: task for claim, (when, task) in self._tasks.items() if when <= moment}
            for claim in due:
                del self._tasks[claim]
            times = [when for when, _ in self._tasks.values()]
            claims = list(self._claims)
        for claim, task in due.items():
            self.pool.submit(functools.partial(task, claim))
        for claim in claims:
            if claim.interrupt_at <= moment:
                claim.interrupt()
        self._tick_at(min([math.inf, *times, *(claim.interrupt_at for claim in claims)]))
