"""A client's claims in one process: renewing those that hold a lock, and ending their sessions."""

import contextlib
import enum
import functools
import logging
import math
import weakref
from collections.abc import Callable

import attrs

from .._config import Settings
from .._connection import Failover
from .._model import DiscoveryError, Prefix, Unavailable, as_discovery_error, client_closed
from .._threads import CallbackPool, Condition, Scheduler, StepThread, now
from .claim import Claim
from .line import Line
from .tenure import MAX_TTL, Tenure, valid_until

log = logging.getLogger("discovery")

RETRY = 0.1
SPARE_FOR = 1.0  # seconds that a released lock's session is kept, in case it is taken again at once
LEAVE_FOR = 3  # in units of `ttl`. By then a session that could not be ended has expired.


class Stage(enum.Enum):
    OPEN = enum.auto()
    """The claim waits for the lock or holds it. When it is due, it is renewed."""
    SPARE = enum.auto()
    """The lock was released cleanly, so the next claim to that lock may reuse the session."""
    LEAVING = enum.auto()
    """The claim has ended but its session has not. When due, that is ended, as a spare's is."""


@attrs.define
class _Entry:
    on_change: Callable[[], None]
    stage: Stage = Stage.OPEN
    due_at: float = math.inf
    """When to renew or end it. Infinite during a request, or while its own thread renews it."""
    give_up_at: float = math.inf


class LockKeeper:
    """Keeps a client's claims. A *claim* is one session's attempt to get and hold a lock.

    A held lock has no thread. The scheduler times its requests, and `renewer` makes them.
    """

    def __init__(
        self, settings: Settings, failover: Failover, scheduler: Scheduler, pool: CallbackPool
    ) -> None:
        self.ttl = min(settings.ttl, MAX_TTL)
        self.failover = failover
        self.scheduler = scheduler
        self.pool = pool
        """Runs the listeners of elections."""
        self.renewer = CallbackPool(scheduler, "renewal")
        """Makes the requests. It runs no application code, so no check or listener delays it."""
        self.closed = False
        self._threads: weakref.WeakSet[StepThread] = weakref.WeakSet()  # of elections
        self._changed = Condition()
        self._entries: dict[Claim, _Entry] = {}
        self._lines: weakref.WeakValueDictionary[str, Line] = weakref.WeakValueDictionary()

    def claim(
        self, name: str, value: bytes | None, on_change: Callable[[], None] = lambda: None
    ) -> Claim:
        """Make a claim. Raises `Unavailable` if no thread can be started to renew it."""
        with self._changed:
            if self.closed:
                raise client_closed()
            self.scheduler.thread.start()
            claim = Claim(name, value, self.ttl, None if value is None else self._take_spare(name))
            self._entries[claim] = _Entry(on_change)
            return claim

    def line(self, name: str) -> Line:
        with self._changed:
            return self._lines.setdefault(name, Line())

    def claims(self) -> list[Claim]:
        return list(self._in(Stage.OPEN))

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
        """Renew the claim in the background from now on."""
        self._renew_at(claim, claim.due_at)

    def leave(self, claim: Claim, reason: str, *, wait: bool) -> str | None:
        """End the claim in this process at once, and in the registry as soon as that answers.

        If the claim had already ended, return the reason, and do not wait for the registry.
        """
        with self._changed:
            entry = self._entries.get(claim)
            # Only the first call acts, since the session may go on to another claim.
            is_first = entry is not None and entry.stage is Stage.OPEN
            if entry and is_first:
                entry.stage, entry.due_at = Stage.LEAVING, math.inf
                entry.give_up_at = now() + LEAVE_FOR * self.ttl
        lost, had_its_key = claim.end(reason).ended, None
        if not is_first:
            return lost
        try:
            if wait and not lost and claim.tenure.session:
                with contextlib.suppress(DiscoveryError), self.failover.use() as link:
                    had_its_key = link.connection.leave_lock(claim.name, claim.tenure.session)
        finally:
            self._end_session_soon(claim, is_spare=bool(had_its_key) and not claim.is_in_doubt)
        return lost or ("it was deleted or revoked" if had_its_key is False else None)

    def close(self) -> None:
        """End all claims. `await_leaving` then waits for the registry."""
        with self._changed:  # holding this makes the clean-up end all the sessions in one batch
            self.closed, entries = True, self._in(Stage.OPEN)
            for thread in self._threads:
                thread.stop()
            for claim in entries:
                self.leave(claim, "the client was closed", wait=False)
            if self._make_all_due():
                self.renewer.submit(self._clean_up)
        for entry in entries.values():
            entry.on_change()

    def await_leaving(self, deadline: float) -> None:
        if self.renewer.shortage:  # as at the exit of Python 3.12, which then starts no thread
            self.scheduler.after(deadline - now(), self.failover.close)
            self._clean_up()
        self._changed.wait_until(lambda: not self._entries, deadline)

    def await_gone(self, claim: Claim, deadline: float) -> None:
        self._changed.wait_until(lambda: claim not in self._entries, deadline)

    def hurry(self) -> None:
        for claim in self.claims():
            claim.hurry()
        if self._make_all_due():
            self._tick_at(0.0)

    def backdate(self, seconds: float) -> None:
        for claim, entry in self._in(Stage.OPEN).items():
            claim.backdate(seconds)
            entry.on_change()

    def _in(self, *stages: Stage) -> dict[Claim, _Entry]:
        with self._changed:
            return {claim: each for claim, each in self._entries.items() if each.stage in stages}

    def _make_all_due(self) -> bool:
        """Make every scheduled renewal and clean-up due now. Return whether there was any."""
        with self._changed:
            waiting = [each for each in self._entries.values() if each.due_at < math.inf]
            for entry in waiting:
                entry.due_at = 0.0
            return bool(waiting)

    # Renewing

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
            entry = self._entries.get(claim)
            if entry and entry.stage is Stage.OPEN:  # or it has just been released
                entry.due_at = when
        self._tick_at(when)

    # Ending sessions

    def _end_session_soon(self, claim: Claim, *, is_spare: bool) -> None:
        with self._changed:
            entry = self._entries[claim]
            if not claim.tenure.session:
                del self._entries[claim]
                self._changed.notify_all()
            elif is_spare and not self.closed:
                entry.stage, entry.due_at = Stage.SPARE, now() + SPARE_FOR
                self._tick_at(entry.due_at)
            else:
                entry.due_at = now()
                self.renewer.submit(self._clean_up)

    def _take_spare(self, name: str) -> Tenure | None:
        for claim in self._in(Stage.SPARE):
            if claim.name == name:
                del self._entries[claim]
                return claim.tenure
        return None

    def _clean_up(self) -> None:
        """End the sessions that are due, which also fails any write that is still on its way."""
        with self._changed:
            ended = self._in(Stage.SPARE, Stage.LEAVING)
            due = {claim: each for claim, each in ended.items() if each.due_at <= now()}
            for entry in due.values():
                entry.stage, entry.due_at = Stage.LEAVING, math.inf
        claims, retrying = [(claim.name, claim.tenure.session) for claim in due], False
        try:
            if due:
                self.failover.ask(lambda connection: connection.end_locks(claims))
        except Exception as error:
            retrying = isinstance(as_discovery_error(error), Unavailable)
        with self._changed:
            for claim, entry in due.items():
                entry.due_at = now() + RETRY
                if not (retrying and now() < entry.give_up_at):
                    del self._entries[claim]
            self._changed.notify_all()
        if retrying:
            self._tick_at(now() + RETRY)

    # All claims share one timer, however quickly locks come and go.

    def _tick_at(self, when: float) -> None:
        if when < math.inf:
            self.scheduler.after(max(0.0, when - now()), self._tick)

    def _tick(self) -> None:
        moment, times = now(), [math.inf]
        with self._changed:
            for claim, entry in self._entries.items():
                if entry.due_at > moment:
                    times.append(entry.due_at)
                elif entry.stage is Stage.OPEN:
                    entry.due_at = math.inf
                    self.renewer.submit(functools.partial(self._renew, claim))
                else:
                    self.renewer.submit(self._clean_up)
        for claim in self.claims():
            if claim.interrupt_at <= moment:
                claim.interrupt()
            times.append(claim.interrupt_at)
        self._tick_at(min(times))
