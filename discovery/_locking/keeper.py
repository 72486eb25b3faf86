"""A client's claims in one process: renewing those that are held, and leaving nothing behind."""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable

import attrs

from .._connection import Failover
from .._model import (
    DiscoveryError,
    Prefix,
    Settings,
    Unavailable,
    as_discovery_error,
    client_closed,
)
from .._threads import CallbackPool, Condition, Scheduler, StepThread, now
from .claim import Claim
from .line import Line
from .tenure import MAX_TTL, Tenure, valid_until

log = logging.getLogger("discovery")

RETRY = 0.1
SPARE_FOR = 1.0  # a released lock's session is kept so long, for one that is taken again at once
LEAVE_FOR = 3  # so many `ttl`. By then a session that could not be ended has expired.


@attrs.define
class _Leaving:
    """A claim that has ended, while its session has not."""

    due_at: float
    """When to end the session. It is infinite while a request is under way."""
    give_up_at: float
    is_spare: bool = False
    """Whether its lock was released in good order, so that the session can be used again."""


class LockKeeper:
    """A held lock has no thread. The scheduler times its requests, and `renewer` makes them."""

    def __init__(
        self, settings: Settings, failover: Failover, scheduler: Scheduler, pool: CallbackPool
    ) -> None:
        self.ttl = min(settings.ttl, MAX_TTL)
        self.failover = failover
        self.scheduler = scheduler
        self.pool = pool
        """For elections' listeners."""
        self.renewer = CallbackPool(scheduler, "renewal")
        """It runs none of the application's code, so no check or listener can hold it up."""
        self.closed = False
        self._threads: weakref.WeakSet[StepThread] = weakref.WeakSet()  # of elections
        self._changed = Condition()
        self._claims: dict[Claim, Callable[[], None]] = {}  # each with its `on_change`
        self._renewals: dict[Claim, float] = {}  # when each is due, unless it is under way
        self._lines: weakref.WeakValueDictionary[str, Line] = weakref.WeakValueDictionary()
        self._leaving: dict[Claim, _Leaving] = {}

    def claim(
        self, name: str, value: bytes | None, on_change: Callable[[], None] = lambda: None
    ) -> Claim:
        """Raises `Unavailable` if the process can have no thread, and so could renew nothing."""
        with self._changed:
            if self.closed:
                raise client_closed()
            self.scheduler.thread.start()
            claim = Claim(name, value, self.ttl, None if value is None else self._take_spare(name))
            self._claims[claim] = on_change
            return claim

    def line(self, name: str) -> Line:
        with self._changed:
            return self._lines.setdefault(name, Line())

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
        self.failover.ask(claim.refresh, give_up=lambda: claim.tenure.ended)

    def wait(self, claim: Claim, target: Prefix, until: float) -> None:
        with self.failover.use() as link:
            claim.wait(link.connection, target, until, lambda: self._tick_at(claim.interrupt_at))

    def keep(self, claim: Claim) -> None:
        """Renew it from now on."""
        self._renew_at(claim, claim.due_at)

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
        leaving = _Leaving(math.inf, now() + LEAVE_FOR * self.ttl)
        with self._changed:
            self._renewals.pop(claim, None)
            self._leaving[claim] = leaving
        had_its_key = None
        try:
            if wait and not lost:
                with contextlib.suppress(DiscoveryError), self.failover.use() as link:
                    had_its_key = link.connection.leave_lock(claim.name, claim.tenure.session)
        finally:
            self._end_session_soon(leaving, is_spare=bool(had_its_key) and not claim.is_in_doubt)
        return lost or ("it was deleted or revoked" if had_its_key is False else None)

    def close(self) -> None:
        """End all claims. `await_leaving` then waits for the registry."""
        with self._changed:  # which keeps the clean-up back until it can take them all at once
            self.closed, claims = True, dict(self._claims)
            for thread in self._threads:
                thread.stop()
            for claim in claims:
                self.leave(claim, "the client was closed", wait=False)
            self._hurry_leaving()
        for on_change in claims.values():
            on_change()

    def await_leaving(self, deadline: float) -> None:
        if self.renewer.shortage:  # as at the exit of Python 3.12, which then starts no thread
            self.scheduler.after(deadline - now(), self.failover.close)
            self._clean_up()
        with self._changed:
            self._changed.wait_for(lambda: not self._leaving, max(0.0, deadline - now()))

    def await_gone(self, claim: Claim, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: claim not in self._leaving, max(0.0, deadline - now()))

    def hurry(self) -> None:
        for claim in self.claims():
            claim.hurry()
        with self._changed:
            self._renewals = dict.fromkeys(self._renewals, 0.0)
            self._hurry_leaving()
        if self._renewals:
            self._tick_at(0.0)

    def backdate(self, seconds: float) -> None:
        with self._changed:
            claims = dict(self._claims)
        for claim, on_change in claims.items():
            claim.backdate(seconds)
            on_change()

    def _end_session_soon(self, leaving: _Leaving, *, is_spare: bool) -> None:
        with self._changed:
            leaving.is_spare = is_spare and not self.closed
            leaving.due_at = now() + SPARE_FOR * leaving.is_spare
        if leaving.due_at > now():
            self._tick_at(leaving.due_at)
        else:
            self.renewer.submit(self._clean_up)

    def _renew(self, claim: Claim) -> None:
        try:
            if not claim.tenure.ended:
                self.refresh(claim)
            next_at = claim.due_at
        except Exception:
            next_at = min(now() + RETRY, valid_until(claim.tenure, self.ttl))
        if not (reason := claim.tenure.ended):
            self._renew_at(claim, next_at)
        elif claim in self.claims():
            log.warning("the lock %r is lost: %s", claim.name, reason)
            self.leave(claim, reason, wait=False)

    def _renew_at(self, claim: Claim, when: float) -> None:
        with self._changed:
            if claim not in self._claims:  # it has just been released
                return
            self._renewals[claim] = when
        self._tick_at(when)

    def _take_spare(self, name: str) -> Tenure | None:
        for claim, leaving in self._leaving.items():
            if leaving.is_spare and claim.name == name:
                del self._leaving[claim]
                return claim.tenure
        return None

    def _hurry_leaving(self) -> None:
        waiting = [each for each in self._leaving.values() if each.due_at < math.inf]
        for leaving in waiting:
            leaving.due_at = 0.0
        if waiting:
            self.renewer.submit(self._clean_up)

    def _clean_up(self) -> None:
        """End the sessions that are due, which also fails any write that is still on its way."""
        with self._changed:
            due = {claim: each for claim, each in self._leaving.items() if each.due_at <= now()}
            for leaving in due.values():
                leaving.due_at, leaving.is_spare = math.inf, False
        claims, retrying = [(claim.name, claim.tenure.session) for claim in due], False
        try:
            if due:
                self.failover.ask(lambda connection: connection.end_locks(claims))
        except Exception as error:
            retrying = isinstance(as_discovery_error(error), Unavailable)
        with self._changed:
            for claim, leaving in due.items():
                leaving.due_at = now() + RETRY
                if not (retrying and now() < leaving.give_up_at):
                    del self._leaving[claim]
            self._changed.notify_all()
        if retrying:
            self._tick_at(now() + RETRY)

    def _tick_at(self, when: float) -> None:
        """All claims share one timer, however quickly locks come and go."""
        if when < math.inf:
            self.scheduler.after(max(0.0, when - now()), self._tick)

    def _tick(self) -> None:
        moment = now()
        with self._changed:
            due = [claim for claim, when in self._renewals.items() if when <= moment]
            for claim in due:
                del self._renewals[claim]
            endings = [each.due_at for each in self._leaving.values()]
            times = [*self._renewals.values(), *(when for when in endings if when > moment)]
            claims = list(self._claims)
        for claim in due:
            self.renewer.submit(functools.partial(self._renew, claim))
        if any(when <= moment for when in endings):
            self.renewer.submit(self._clean_up)
        for claim in claims:
            if claim.interrupt_at <= moment:
                claim.interrupt()
        self._tick_at(min([math.inf, *times, *(claim.interrupt_at for claim in claims)]))
