"""Carrying out a round's steps: what all registries share, and the way of those with sessions."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable

from .._config import Endpoint
from .._connection import Heartbeat, Link
from .._model import AccessDenied, Refused, SessionExpired, batches
from .._threads import now
from ..backend import Connection
from .desired import DesiredState
from .ownership import Ownership
from .record import Step

FEW = 8

Request = Callable[[list[Step]], list[Step]]
"""Carries out a batch of steps, and returns those that it did."""


class Publisher(abc.ABC):
    """One way in which a registry keeps records alive."""

    shows_failing = False
    """Whether it can hold a record whose check fails, out of the watchers' sight."""

    def __init__(self, desired: DesiredState, period: float) -> None:
        self._period = period
        self._desired = desired
        self._write_seconds = 1e-6

    @abc.abstractmethod
    def session_for(self, session: str | None) -> str | None:
        """The session that records are to be on, given the client's."""

    @abc.abstractmethod
    def carry_out(
        self, link: Link, steps: list[Step], session: str | None, asked: float, round_at: float
    ) -> list[Step]:
        """Return the steps whose outcome other clients can see.

        `asked` is when their listings were asked for, and `round_at` when the next round is due.
        """

    def withdraw_orphans(self, connection: Connection, session: str) -> None:  # noqa: B027
        """Remove records that nobody wants, but that would live as long as the session."""

    def scan_others(self, here: Endpoint, ownership: Ownership) -> None:  # noqa: B027
        """Look for an owner's records where the current endpoint does not show them."""

    def _withdraw(self, connection: Connection, steps: list[Step]) -> list[Step]:
        def request(batch: list[Step]) -> list[Step]:
            listings = {step.record.key: step.listing for step in batch if step.listing}
            connection.withdraw_many(listings)
            return batch

        return self._in_batches(connection, steps, Step.needs_withdrawal, request)

    def _write(
        self, link: Link, steps: list[Step], session: str | None, round_at: float
    ) -> list[Step]:
        """Writing is limited in time, so that hundreds of new records cannot delay a heartbeat."""
        until = max(round_at, now() + self._period / 2)
        request = functools.partial(self._publish, link, session, until)
        return self._in_batches(link.connection, steps, Step.needs_write, request)

    def _in_batches(
        self,
        connection: Connection,
        steps: list[Step],
        needs: Callable[[Step], bool],
        request: Request,
    ) -> list[Step]:
        """Make the request for the steps that need it. Drop those that fail, to be tried again."""
        # Those that failed before go last, so that they cannot use up the others' time.
        due = sorted(filter(needs, steps), key=lambda step: step.record.error is not None)
        done = {
            step.record
            for batch in batches(due, connection.write_batch)
            for step in self._attempt(batch, request)
        }
        failed = {step.record for step in due} - done
        for record in failed:
            if not record.dirty:  # after an error it is dirty already, and waits for the backoff
                self._desired.mark_dirty(record)
        return [step for step in steps if step.record not in failed]

    def _attempt(self, batch: list[Step], request: Request) -> list[Step]:
        try:
            return request(batch)
        except (AccessDenied, Refused, SessionExpired) as error:
            if len(batch) > 1 and not isinstance(error, SessionExpired):  # it may concern only one
                half = len(batch) // 2
                return self._attempt(batch[:half], request) + self._attempt(batch[half:], request)
            self._desired.fail([step.record for step in batch], error, hidden=True)
            return []
        finally:
            self._desired.note_answer()

    def _publish(
        self, link: Link, session: str | None, until: float, steps: list[Step]
    ) -> list[Step]:
        """Write as many as are likely to be done by the time `until`."""
        started, writes = now(), []
        fitting = max(FEW, int((until - started) / self._write_seconds))
        steps = [step for step in steps if step.record.wanted == step.wanted][:fitting]
        if started > until or not steps:
            return []
        for step in steps:
            assert step.wanted
            self._desired.note_write(step.record, link.endpoint, step.wanted)
            writes.append((step.wanted, step.listing))
        written = link.connection.publish_many(writes, session)
        if len(writes) >= FEW:  # with fewer, the time is mostly the round trip's
            self._write_seconds = max(1e-6, (now() - started) / len(writes))
        return list(itertools.compress(steps, written))


class SessionPublisher(Publisher):
    """Records last as long as the client's session, and a write that is answered is visible."""

    def __init__(self, desired: DesiredState, period: float, heartbeat: Heartbeat) -> None:
        super().__init__(desired, period)
        self._heartbeat = heartbeat

    def session_for(self, session: str | None) -> str | None:
        return session

    def carry_out(
        self, link: Link, steps: list[Step], session: str | None, asked: float, round_at: float
    ) -> list[Step]:
        steps = self._withdraw(link.connection, steps)
        if session is not None:
            return self._write(link, steps, session, round_at)
        # Nothing can be written until the next session, which starts a new round.
        if error := self._heartbeat.error:
            writes = [step.record for step in steps if step.needs_write()]
            self._desired.fail(writes, error, hidden=True)
        return [step for step in steps if not step.needs_write()]

    def withdraw_orphans(self, connection: Connection, session: str) -> None:
        """A restored backup leaves them, and so does a write that lands after its timeout."""
        with contextlib.suppress(AccessDenied):
            attached = connection.attached(session)
            with self._desired.changed:
                ours = self._heartbeat.holds(session)  # not if records were handed over on it
                orphans = [key for key in attached if ours and not self._desired.get(key)]
            for keys in batches(orphans, connection.write_batch):
                found = connection.listings(keys).items()
                connection.withdraw_many(
                    {key: each for key, each in found if each.record and each.session == session}
                )
