"""Carrying out the reconciler's steps: the base class, and the publisher that uses a session."""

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
"""Carries out a batch of steps, and returns the steps that it completed."""


class Publisher(abc.ABC):
    """Writes and withdraws records in the way that one kind of registry requires."""

    shows_failing = False
    """Whether the registry can keep a record whose check fails, hidden from watchers."""

    def __init__(self, desired: DesiredState, period: float) -> None:
        self._period = period
        self._desired = desired
        self._write_seconds = 1e-6

    @abc.abstractmethod
    def session_for(self, session: str | None) -> str | None:
        """Given the client's session, return the session to attach records to, if any."""

    @abc.abstractmethod
    def carry_out(
        self, link: Link, steps: list[Step], session: str | None, asked: float, round_at: float
    ) -> list[Step]:
        """Carry out the steps, and return those whose outcome other clients can see.

        `asked` is when their listings were asked for, and `round_at` when the next round is due.
        """

    def withdraw_orphans(self, connection: Connection, session: str) -> None:  # noqa: B027
        """Remove records that nobody wants, but that would live as long as the session."""

    def scan_others(self, here: Endpoint, ownership: Ownership) -> None:  # noqa: B027
        """Look for an owner's records on endpoints other than the current one, `here`."""

    def _withdraw(self, connection: Connection, steps: list[Step]) -> list[Step]:
        def request(batch: list[Step]) -> list[Step]:
            listings = {step.record.key: step.listing for step in batch if step.listing}
            connection.withdraw_many(listings)
            return batch

        return self._in_batches(connection, steps, Step.needs_withdrawal, request)

    def _write(
        self, link: Link, steps: list[Step], session: str | None, round_at: float
    ) -> list[Step]:
        """Write records, but for a limited time, so that hundreds cannot delay a heartbeat."""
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
        """Make the request for the steps that need it, and return all steps but the failed ones.

        The records of the failed steps are left dirty, so that they are tried again.
        """
        # Records that failed before go last, so that they cannot use up the others' time.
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
            if len(batch) > 1 and not isinstance(error, SessionExpired):  # maybe one record's fault
                half = len(batch) // 2
                return self._attempt(batch[:half], request) + self._attempt(batch[half:], request)
            self._desired.fail([step.record for step in batch], error, hidden=True)
            return []
        finally:
            self._desired.note_answer()

    def _publish(
        self, link: Link, session: str | None, until: float, steps: list[Step]
    ) -> list[Step]:
        """Write as many records as should fit before the time `until`, and return their steps."""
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
        """Remove unwanted records, left by a restored backup or a write that outran its timeout."""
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
