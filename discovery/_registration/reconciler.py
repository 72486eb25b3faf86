"""The one thread that makes the registry hold what a client wants registered."""

import logging
from collections.abc import Callable

from .._connection import Failover, Heartbeat, Link
from .._model import AccessDenied, DiscoveryError, Refused, as_discovery_error, batches
from .._threads import Backoff, CallbackPool, Scheduler, StepThread, jitter, now
from ..backend import AgentConnection, Backend, Connection
from .agents import AgentPublisher
from .desired import DesiredState
from .ownership import Ownership
from .publisher import Publisher, SessionPublisher
from .record import Action, DesiredRecord, Stage, Step, plan

log = logging.getLogger("discovery")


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
        self._on_sessions = SessionPublisher(desired, self._settings.period, heartbeat)
        self._on_agents = AgentPublisher(desired, failover, self._settings, scheduler, pool)
        self._backoff = Backoff(reset_after=0.0)
        self._session: str | None = None
        self._round_at = 0.0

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
                        self._publisher(link.connection).withdraw_orphans(link.connection, session)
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
            if ownership.scanned(link.connection.all_listings(), link.endpoint, now()):
                self._publisher(link.connection).scan_others(link.endpoint, ownership)
        except (AccessDenied, Refused) as error:  # what is declared may still be allowed
            log.warning("cannot look for the records of %r: %s", ownership.owner, error)
            ownership.scan_refused(now())

    def _reconcile(self, link: Link, records: list[DesiredRecord], session: str | None) -> None:
        asked, publisher = now(), self._publisher(link.connection)
        session = publisher.session_for(session)
        steps = self._plan(link.connection, records, session)
        for step in publisher.carry_out(link, steps, session, asked, self._round_at):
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
            if len(groups := _suspects(records, error)) > 1:  # one bad record must not stop all
                return [step for group in groups for step in self._plan(connection, group, session)]
            # A record that was closed before it was ever written needs no right to go away.
            done = [each for each in records if each.instance is None and not each.written_to]
            self._desired.fail([each for each in records if each not in done], error, hidden=False)
            return [Step(Action.NOTHING, record, None, None) for record in done]
        self._desired.note_answer()
        for record in records:
            self._desired.note_listing(record, listings.get(record.key))
        shows = self._publisher(connection).shows_failing
        steps = (plan(each, listings.get(each.key), session, report=shows) for each in records)
        return [step for step in steps if step.record.stage is not Stage.HANDED_OVER]

    def _publisher(self, connection: Connection) -> Publisher:
        return self._on_agents if isinstance(connection, AgentConnection) else self._on_sessions


def _suspects(records: list[DesiredRecord], error: DiscoveryError) -> list[list[DesiredRecord]]:
    """Split the records to find the one at fault: by service if denied, in halves if refused."""
    if isinstance(error, Refused):
        return list(batches(records, (len(records) + 1) // 2))
    names = {record.key[0] for record in records}
    return [[each for each in records if each.key[0] == name] for name in names]
