"""Where the application's wishes about registration are checked and entered."""

import logging
import time
from collections.abc import Callable, Collection

from ._callbacks import CallbackPool
from ._check import Check, as_check
from ._claim import Claim
from ._errors import Closed, ConfigError
from ._estate import Estate
from ._gate import Gate
from ._heartbeat import Heartbeat
from ._instance import Instance
from ._keeper import Keeper
from ._process import current_pid
from ._records import Record
from ._timer import Timer
from .backend import Backend

log = logging.getLogger("discovery")

GOODBYE = 0.6  # how long a close waits for a registry that does not answer


class Desk:
    """Runs on the application's threads. The keeper's thread does all the requests."""

    def __init__(
        self, backend: Backend, heartbeat: Heartbeat, timer: Timer, pool: CallbackPool
    ) -> None:
        self.settings = backend.settings
        self.keeper = Keeper(backend, heartbeat, timer, pool)
        self.ledger = self.keeper.ledger
        self._backend = backend
        self._heartbeat = heartbeat
        self._timer = timer
        self._pool = pool
        self._pid = current_pid()
        self._closed = False

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave the parent's records alone."""
        return current_pid() != self._pid

    def declare(
        self, instance: Instance, check: Check | Callable[[], object] | None, estate: Estate | None
    ) -> Claim:
        """Claim an instance. If it is claimed already, that claim is brought up to date."""
        if not isinstance(instance, Instance):
            raise ConfigError(f"expected a discovery.Instance, not {instance!r}")
        owner, incarnation = (
            (estate.owner, estate.incarnation) if estate else (None, time.time_ns())
        )
        record, check = Record(instance, incarnation, owner), as_check(check)
        self._backend.check(record)
        with self.ledger.changed:
            self._start(estate)
            claim = self.ledger.claims.get(record.key)
            if claim is None or claim.instance is None:
                claim = Claim(record.key, incarnation, owner, instance)
                self._set_check(claim, check, healthy=None)
                self.ledger.add(claim)
            elif claim.owner != owner:
                holder = f"the registrar {claim.owner!r}" if claim.owner else "Client.register"
                raise ConfigError(f"{claim} is already registered through {holder}")
            else:
                self._set_check(claim, check, healthy=claim.healthy if claim.declared else None)
                claim.instance, claim.declared = instance, True
                self.ledger.touch(claim)
        return claim

    def amend(self, claim: Claim, change: Callable[[Instance], Instance]) -> None:
        with self.ledger.changed:
            if claim.instance is None:
                raise Closed(f"the registration of {claim} is closed: register it again")
            instance = change(claim.instance)
            self._backend.check(Record(instance, claim.incarnation, claim.owner))
            claim.instance = instance
            self.ledger.touch(claim)

    def retract(self, claims: Collection[Claim]) -> float:
        """Withdraw, and wait for it. Return the time at which patience with the registry ends."""
        self.ledger.close(claims)
        patience = 0.0 if self.keeper.thread.stopped else GOODBYE
        return self.ledger.await_withdrawal(claims, patience, limit=self.settings.ttl)

    def open_estate(self, owner: str, probation: float) -> Estate:
        with self.ledger.changed:
            self._start(None)
            estate = self.keeper.estates.setdefault(
                owner, Estate(owner, probation, self.ledger, self.settings)
            )
        self.keeper.thread.wake()
        return estate

    def close_estate(self, estate: Estate, *, deregister: bool) -> list[Claim]:
        """Hand over what is to stay, and return the claims that remain to be retracted."""
        with self.ledger.changed:
            if estate.closed:
                return []
            estate.closed = True
            del self.keeper.estates[estate.owner]
            staying = [
                claim
                for claim in self.ledger.of(estate.owner)
                if claim.instance
                and claim.healthy is not False
                and not (deregister and claim.declared)
            ]
            self.ledger.release(staying)
            if staying:
                self._heartbeat.abandon_session()
            return self.ledger.of(estate.owner)

    def close(self, *, deregister: bool) -> float:
        with self.ledger.changed:
            self._closed = True
            for estate in list(self.keeper.estates.values()):
                self.close_estate(estate, deregister=deregister)
            claims = list(self.ledger.claims.values())
        return self.retract(claims)

    def _start(self, estate: Estate | None) -> None:
        if self._closed or (estate and estate.closed):
            raise Closed(
                f"the {'client' if self._closed else 'registrar'} is closed: make a new one"
            )
        self._heartbeat.thread.start()
        self.keeper.thread.start()

    def _set_check(self, claim: Claim, check: Check | None, healthy: bool | None) -> None:
        """A new check takes over the old one's results, so declaring again resets no health."""
        if claim.gate and check:
            claim.gate.replace(check)
        elif claim.gate:
            claim.gate.stopped, claim.gate = True, None
        elif check:
            claim.gate = Gate(check, healthy, self._timer, self._pool, lambda: self._verdict(claim))
            claim.gate.start()

    def _verdict(self, claim: Claim) -> None:
        if claim.gate and not claim.healthy:
            log.warning("%s is withheld, because its check fails: %s", claim, claim.gate.failure)
        self.ledger.touch(claim)
