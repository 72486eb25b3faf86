"""The one thread that keeps all of a client's registrations true."""

import contextlib
import logging

from ._agents import Agents
from ._backoff import Backoff, jitter
from ._callbacks import CallbackPool
from ._claim import Action, Claim
from ._clock import now
from ._endpoints import Endpoints, Link
from ._errands import Errands
from ._errors import AccessDenied, Refused, as_discovery_error
from ._estate import Estate
from ._heartbeat import Heartbeat
from ._ledger import Ledger
from ._round import Round
from ._thread import StepThread
from ._timer import Timer
from .backend import AgentConnection, Backend, Connection

log = logging.getLogger("discovery")


class Keeper:
    """Makes a round of all claims four times per `ttl`, and of those that change at once."""

    def __init__(
        self, backend: Backend, heartbeat: Heartbeat, timer: Timer, pool: CallbackPool
    ) -> None:
        self.thread = StepThread("registrations", self._step)
        self.ledger = Ledger(self.thread.wake)
        self.estates: dict[str, Estate] = {}
        self.endpoints = Endpoints(backend)  # its own, so that only its own trouble moves it
        self._settings = backend.settings
        self._heartbeat = heartbeat
        self._errands = Errands(self.ledger, self.endpoints, self._settings.ttl, timer, pool)
        self._agents = Agents(self.ledger, self.endpoints, self._errands, self._settings.ttl)
        self._backoff = Backoff(reset_after=0.0)
        self._session: str | None = None
        self._round_at = 0.0

    def registry_answered(self) -> None:
        if self._heartbeat.session != self._session:
            self.thread.wake()

    def _step(self) -> float:
        # The session is read before the claims, so one that was handed over never gets a new one.
        started, session = now(), self._heartbeat.session
        everything = started >= self._round_at or session != self._session
        self._session = session
        if everything:
            self._round_at = started + jitter(self._settings.period)
        claims = self.ledger.take(everything=everything)
        estates = [estate for estate in list(self.estates.values()) if estate.survey_at <= started]
        try:
            if claims or estates or (everything and session):
                with self.endpoints.use() as link:
                    for estate in estates:
                        self._survey(link, estate)
                    claims = list(dict.fromkeys(claims + self.ledger.take(everything=False)))
                    if claims:
                        self._reconcile(link, claims, session)
                    if everything and session:
                        self._drop_orphans(link.connection, session)
        except Exception as error:
            if not self.thread.stopped:
                self.ledger.fail(claims, as_discovery_error(error), hidden=False)
        return self._delay()

    def _survey(self, link: Link, estate: Estate) -> None:
        try:
            first = estate.survey(link.connection.all_listings(), link.endpoint, now())
            if first and isinstance(link.connection, AgentConnection):
                self._errands.survey_others(link.endpoint, estate)
        except (AccessDenied, Refused) as error:  # what is declared may still be allowed
            log.warning("cannot look for the records of %r: %s", estate.owner, error)
            estate.survey_at = now() + self._settings.audit_interval

    def _reconcile(self, link: Link, claims: list[Claim], session: str | None) -> None:
        asked, connection = now(), link.connection
        agent = connection if isinstance(connection, AgentConnection) else None
        round = Round(self.ledger, link, claims, None if agent else session)
        round.withdraw()
        if agent:
            round.send_heartbeats(agent)
        elif session is None:
            self._await_session(round.take_writes())
        round.publish(until=max(self._round_at, now() + self._settings.period / 2))
        steps = list(round.steps.values())
        for step in self._agents.confirm(link, agent, steps) if agent else steps:
            superseded = step.action is Action.STAND_BY
            self.ledger.settle(step.claim, step.wanted, asked, superseded=superseded)

    def _drop_orphans(self, connection: Connection, session: str) -> None:
        """A restored backup, or a write that landed after its timeout, can leave a record on our
        session that nothing claims. It would live for as long as the client does.
        """
        with contextlib.suppress(AccessDenied):
            attached = connection.attached(session)
            with self.ledger.changed:
                ours = self._heartbeat.holds(session)  # not if records were handed over on it
                orphans = [key for key in attached if ours and key not in self.ledger.claims]
            for key, listing in connection.listings(orphans).items() if orphans else ():
                if listing.record and listing.session == session:
                    connection.withdraw(key, listing)

    def _await_session(self, claims: list[Claim]) -> None:
        """A new session starts a round. Until then, its trouble is the claims' trouble."""
        if error := self._heartbeat.error:
            self.ledger.fail(claims, error, hidden=True)

    def _delay(self) -> float:
        with self.ledger.changed:
            claims = self.ledger.claims.values()
            surveys = [estate.survey_at for estate in self.estates.values()]
            behind = any(claim.dirty for claim in claims) or any(at <= now() for at in surveys)
        if behind:
            return min(self._backoff.failed(now()), max(0.0, self._round_at - now()))
        self._backoff.succeeded(now())
        return max(0.0, min([self._round_at, *surveys]) - now())
