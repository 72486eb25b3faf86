"""The one thread that makes the registry hold what a client wants registered."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from functools import partial

from .._connection import Failover, Heartbeat, Link
from .._model import (
    AccessDenied,
    DiscoveryError,
    Refused,
    SessionExpired,
    as_discovery_error,
    batches,
)
from .._threads import Backoff, CallbackPool, Scheduler, StepThread, jitter, now
from ..backend import AgentConnection, Backend, Connection
from .agents import AgentPublisher
from .desired import DesiredState
from .ownership import Ownership
from .record import Action, DesiredRecord, Step, plan

log = logging.getLogger("discovery")

FEW = 8

Request = Callable[[list[Step]], list[Step]]
"""Carries out a batch of steps, and returns those that it did."""


class Reconciler:
    """Runs a round over all records four times per `ttl`, and over changed ones at once.

    A round reads what is listed and mends what differs. It takes nothing on trust, because a
    lease can be renewed even though its keys were deleted.
    """

    def __init__(
        self,
        backend: Backend,
        failover: Failover,
        desired: DesiredState,
        ownerships: Callable[[], list[Ownership]],
        heartbeat: Heartbeat,
        scheduler: Scheduler,
        pool: CallbackPool,
    ) -> None:
        self.thread = StepThread("registrations", self._step)
        self.failover = failover
        self._settings = backend.settings
        self._desired = desired
        self._ownerships = ownerships
        self._heartbeat = heartbeat
        self._agents = AgentPublisher(desired, self.failover, self._settings.ttl, scheduler, pool)
        self._backoff = Backoff(reset_after=0.0)
        self._session: str | None = None
        self._round_at = 0.0
        self._write_seconds = 1e-6

    def registry_answered(self) -> None:
        if self._heartbeat.session != self._session:
            self.thread.wake()

    def _step(self) -> float:
        # The session is read before the records. Otherwise a record that is handed over in
        # between could be put on the next session, and be kept alive by it.
        started, session = now(), self._heartbeat.session
        everything = started >= self._round_at or session != self._session
        self._session = session
        if everything:
            self._round_at = started + jitter(self._settings.period)
        records = self._desired.take(everything=everything)
        scans = [each for each in self._ownerships() if each.scan_at <= started]
        try:
            if records or scans or (everything and session):
                with self.failover.use() as link:
                    for ownership in scans:
                        self._scan(link, ownership)
                    records = list(dict.fromkeys(records + self._desired.take(everything=False)))
                    if records:
                        self._reconcile(link, records, session)
                    if everything and session:
                        self._withdraw_orphans(link.connection, session)
        except Exception as error:
            if not self.thread.stopped:
                self._desired.fail(records, as_discovery_error(error), hidden=False)
        return self._delay()

    def _delay(self) -> float:
        with self._desired.changed:
            scans = [ownership.scan_at for ownership in self._ownerships()]
            behind = any(record.dirty for record in self._desired.all())
        if behind or any(at <= now() for at in scans):
            return min(self._backoff.failed(now()), max(0.0, self._round_at - now()))
        self._backoff.succeeded(now())
        return max(0.0, min([self._round_at, *scans]) - now())

    def _scan(self, link: Link, ownership: Ownership) -> None:
        try:
            first = ownership.scanned(link.connection.all_listings(), link.endpoint, now())
            if first and isinstance(link.connection, AgentConnection):
                self._agents.scan_others(link.endpoint, ownership)
        except (AccessDenied, Refused) as error:  # what is declared may still be allowed
            log.warning("cannot look for the records of %r: %s", ownership.owner, error)
            ownership.scan_refused(now())

    def _reconcile(self, link: Link, records: list[DesiredRecord], session: str | None) -> None:
        asked, connection = now(), link.connection
        agent = connection if isinstance(connection, AgentConnection) else None
        session = None if agent else session
        steps = self._plan(connection, records, session)
        send = partial(self._in_batches, connection)
        # An agent withdraws one record at a time. The catalog can drop many at once, but not
        # without a leader, so it comes first only where the agent would take long.
        catalog_first = sum(map(Step.needs_withdrawal, steps)) > FEW
        if agent and catalog_first:
            self._agents.evict_withdrawn(agent, steps)
        steps = send(steps, Step.needs_withdrawal, partial(self._withdraw, connection))
        if agent and not catalog_first:
            self._agents.evict_withdrawn(agent, steps)
        if agent:
            steps = send(steps, Step.needs_heartbeat, partial(self._agents.heartbeat, link, agent))
            seconds = now() - asked
            steps = send(steps, Step.needs_report, partial(self._agents.report, link, agent))
            steps = self._agents.within_capacity(link, steps, seconds)
        elif session is None:
            steps = self._without_writes(steps)
        # Writing is limited in time, so that hundreds of new records cannot delay a heartbeat.
        until = max(self._round_at, now() + self._settings.period / 2)
        steps = send(steps, Step.needs_write, partial(self._publish, link, session, until))
        for step in self._agents.confirm(link, agent, steps) if agent else steps:
            if step.failing:
                self._desired.confirm_failing(step.record)
            else:
                superseded = step.action is Action.STAND_BY
                self._desired.confirm(step.record, step.wanted, asked, superseded=superseded)

    def _plan(
        self, connection: Connection, records: list[DesiredRecord], session: str | None
    ) -> list[Step]:
        try:
            listings = connection.listings([record.key for record in records])
        except (AccessDenied, Refused) as error:
            if len(groups := _suspects(records, error)) > 1:  # it must not stop the others
                return [step for group in groups for step in self._plan(connection, group, session)]
            # A record that was closed before it was ever written needs no right to go away.
            done = [each for each in records if each.instance is None and not each.written_to]
            self._desired.fail([each for each in records if each not in done], error, hidden=False)
            return [Step(Action.NOTHING, record, None, None) for record in done]
        self._desired.note_answer()
        for record in records:
            self._desired.note_listing(record, listings.get(record.key))
        on_agent = isinstance(connection, AgentConnection)
        steps = (plan(each, listings.get(each.key), session, on_agent=on_agent) for each in records)
        return [step for step in steps if not step.record.released]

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

    def _withdraw(self, connection: Connection, steps: list[Step]) -> list[Step]:
        connection.withdraw_many({step.record.key: step.listing for step in steps if step.listing})
        return steps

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

    def _without_writes(self, steps: list[Step]) -> list[Step]:
        """Nothing can be published without a session, so its error is reported on each write.

        The next session starts a new round.
        """
        if error := self._heartbeat.error:
            writes = [step.record for step in steps if step.needs_write()]
            self._desired.fail(writes, error, hidden=True)
        return [step for step in steps if not step.needs_write()]

    def _withdraw_orphans(self, connection: Connection, session: str) -> None:
        """Remove records on our session that nobody wants, which would live as long as we do.

        A restored backup leaves such records, and so does a write that lands after its timeout.
        """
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


def _suspects(records: list[DesiredRecord], error: DiscoveryError) -> list[list[DesiredRecord]]:
    """Groups of which only one may be at fault. Rights go by service, and limits by record."""
    if isinstance(error, Refused):
        return list(batches(records, (len(records) + 1) // 2))
    names = {record.key[0] for record in records}
    return [[each for each in records if each.key[0] == name] for name in names]
