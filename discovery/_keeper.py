"""The one thread that keeps all of a client's registrations true."""

import logging
import threading
import time

from ._backoff import Backoff, jitter
from ._claim import Action, Claim, decide
from ._clock import now
from ._endpoints import Endpoints, Link
from ._errors import (
    AccessDenied,
    Closed,
    ConfigError,
    DiscoveryError,
    Refused,
    SessionExpired,
    as_discovery_error,
)
from ._heartbeat import Heartbeat
from ._instance import Instance
from ._records import Key, Record
from ._thread import StepThread
from .backend import AgentConnection, Backend, Listing

log = logging.getLogger("discovery")


class Keeper:
    """Four times per `ttl` it reads what is listed, and mends whatever differs from the claims.

    A renewed lease does not show that its keys still exist, so nothing is taken on trust.
    """

    def __init__(self, backend: Backend, heartbeat: Heartbeat) -> None:
        self.settings = backend.settings
        self.changed = threading.Condition()
        self.thread = StepThread("registrations", self._step)
        self._backend = backend
        self._heartbeat = heartbeat
        self.endpoints = Endpoints(backend)  # its own, so that only its own trouble moves it
        self._claims: dict[Key, Claim] = {}
        self._closing = False
        self._session: str | None = None
        self._round_at = 0.0
        self._progress_at = 0.0
        self._backoff = Backoff(reset_after=0.0)

    def declare(self, instance: Instance) -> Claim:
        if not isinstance(instance, Instance):
            raise ConfigError(f"expected a discovery.Instance, not {instance!r}")
        record = Record(instance, time.time_ns())
        self._backend.check(record)
        with self.changed:
            if self._closing:
                raise Closed("the client is closed: make a new one")
            claim = self._claims.get(record.key)
            if claim is None:
                claim = Claim(record.key, record.incarnation, instance)
            elif claim.instance is None:  # its withdrawal is overtaken
                claim = Claim(record.key, claim.incarnation, instance, homes=claim.homes)
            claim.instance = instance
            self._claims[record.key] = claim
        self._heartbeat.thread.start()
        self.thread.start()
        self.touch(claim)
        return claim

    def touch(self, claim: Claim) -> None:
        with self.changed:
            claim.dirty = True
            self.changed.notify_all()
        self.thread.wake()

    def retract(self, claims: list[Claim], patience: float) -> float:
        """Close claims, and wait for their withdrawal for as long as the registry keeps answering.

        Return the time at which patience would have run out.
        """
        started = now()
        with self.changed:
            for claim in claims:
                claim.instance = claim.error = None
                self.touch(claim)
            while True:
                deadline = max(started, min(self._progress_at, started + self.settings.ttl))
                deadline += patience
                waiting = any(self._claims.get(c.key) is c and not c.error for c in claims)
                if not waiting or now() >= deadline:
                    return deadline
                self.changed.wait(deadline - now())

    def close(self, patience: float) -> float:
        with self.changed:
            self._closing = True
            claims = list(self._claims.values())
        return self.retract(claims, 0.0 if self.thread.stopped else patience)

    def registry_answered(self) -> None:
        if self._heartbeat.session != self._session:
            self.thread.wake()

    def _step(self) -> float | None:
        started, session = now(), self._heartbeat.session
        everything = started >= self._round_at or session != self._session
        self._session = session
        if everything:
            self._round_at = started + jitter(self.settings.period)
        with self.changed:
            claims = [claim for claim in self._claims.values() if everything or claim.dirty]
            for claim in claims:
                claim.dirty = False
        try:
            if claims:
                with self.endpoints.use() as link:
                    self._reconcile(link, claims, session)
        except Exception as error:
            if not self.thread.stopped:
                self._fail(claims, as_discovery_error(error))
        with self.changed:
            if not self._claims:
                return None
            if not any(claim.dirty for claim in self._claims.values()):
                self._backoff.succeeded(now())
                return max(0.0, self._round_at - now())
        return max(0.0, min(self._backoff.failed(now()), self._round_at - now()))

    def _reconcile(self, link: Link, claims: list[Claim], session: str | None) -> None:
        connection, asked = link.connection, now()
        if isinstance(connection, AgentConnection):
            session = None
        listings = connection.listings([claim.key for claim in claims])
        plan = []
        for claim in claims:
            wanted, listing = claim.wanted, listings.get(claim.key)
            plan.append((decide(claim, wanted, listing, session), claim, wanted, listing))
        # Writes come last and yield to the next round, so that hundreds cost no heartbeat.
        plan.sort(key=lambda step: step[0] is Action.PUBLISH)
        yield_at = max(self._round_at, now() + self.settings.period / 2)
        for action, claim, wanted, listing in plan:
            if action is Action.PUBLISH and (now() > yield_at or claim.wanted != wanted):
                self.touch(claim)
                continue
            try:
                self._act(link, action, claim, wanted, listing, session)
            except (AccessDenied, Refused, SessionExpired) as error:  # this record's own trouble
                self._fail([claim], error)
            else:
                self._settle(claim, wanted, asked, superseded=action is Action.STAND_BY)

    def _act(
        self,
        link: Link,
        action: Action,
        claim: Claim,
        wanted: Record | None,
        listing: Listing | None,
        session: str | None,
    ) -> None:
        connection = link.connection
        if action is Action.WITHDRAW and listing:
            connection.withdraw(claim.key, listing)
        elif action is Action.KEEP and wanted and isinstance(connection, AgentConnection):
            connection.heartbeat(wanted)
        elif action is Action.PUBLISH and wanted:
            if session is None and not isinstance(connection, AgentConnection):
                raise SessionExpired(f"there is no session yet: {self._heartbeat.error}")
            claim.homes.add(link.endpoint)
            connection.publish(wanted, session, listing)
        self._progress_at = now()

    def _settle(self, claim: Claim, record: Record | None, at: float, *, superseded: bool) -> None:
        with self.changed:
            claim.confirmed, claim.confirmed_at = record, at
            claim.superseded, claim.error = superseded, None
            if record is None and claim.instance is None and self._claims.get(claim.key) is claim:
                del self._claims[claim.key]
            self.changed.notify_all()

    def _fail(self, claims: list[Claim], error: DiscoveryError) -> None:
        with self.changed:
            news = any(claim.error is None for claim in claims)
            for claim in claims:
                claim.error, claim.dirty = error, True
            self.changed.notify_all()
        if news:
            log.warning("registering %s: %s", claims[0].key, error)
