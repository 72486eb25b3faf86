"""One owner's records: inheriting them from the previous process, and sweeping the leftovers."""

import logging
import math
import time

from ._backoff import jitter
from ._claim import Claim
from ._ledger import Ledger
from ._records import Key
from ._settings import Settings
from .backend import Listing

log = logging.getLogger("discovery")


class Estate:
    """Only records that carry the owner's name, and are no newer than this process, are touched."""

    def __init__(self, owner: str, probation: float, ledger: Ledger, settings: Settings) -> None:
        self.owner = owner
        self.incarnation = time.time_ns()
        self.survey_at = -math.inf
        """When the owner's records are next to be read."""
        self.closed = False
        self._probation = probation
        self._ends_at = math.inf if probation else -math.inf
        self._ledger = ledger
        self._settings = settings
        self._deregistered: set[Key] = set()

    def on_probation(self, now: float) -> bool:
        return now < self._ends_at

    def end_probation(self) -> None:
        with self._ledger.changed:
            self._ends_at = self.survey_at = -math.inf

    def deregister(self, key: Key, now: float) -> list[Claim]:
        """Remove a record whether or not it has been seen yet. Return the claim to wait for."""
        with self._ledger.changed:
            if self.on_probation(now):
                self._deregistered.add(key)
            if key not in self._ledger.claims:
                self._ledger.add(Claim(key, self.incarnation, self.owner, None))
            claims = [claim for claim in [self._ledger.claims[key]] if claim.owner == self.owner]
            self._ledger.close(claims)
            return claims

    def survey(self, listings: dict[Key, Listing], now: float) -> None:
        """Act on what, of all that the registry holds, is in the owner's name."""
        with self._ledger.changed:
            if self.closed:
                return
            if self._ends_at == math.inf:  # the first contact
                self._ends_at = now + self._probation
            older = {
                key: listing
                for key, listing in listings.items()
                if listing.record
                and listing.record.owner == self.owner
                and listing.record.incarnation <= self.incarnation
            }
            if self.on_probation(now):
                self._inherit(older)
                self.survey_at = min(now + self._settings.period, self._ends_at)
            else:
                self._sweep(older)
                self.survey_at = now + jitter(self._settings.audit_interval)

    def _inherit(self, listings: dict[Key, Listing]) -> None:
        for key, listing in listings.items():
            if not (listing.alive and listing.record) or key in self._deregistered:
                continue
            if listing.record.incarnation == self.incarnation:
                continue
            claim = self._ledger.claims.get(key)
            if claim is None:
                instance = listing.record.instance
                claim = Claim(key, self.incarnation, self.owner, instance, declared=False)
                self._ledger.add(claim)
            if claim.owner == self.owner and not claim.inherited:
                claim.inherited = True
                self._ledger.touch(claim)

    def _sweep(self, listings: dict[Key, Listing]) -> None:
        self._deregistered.clear()
        kept = [c for c in self._ledger.of(self.owner) if c.instance and not c.declared]
        self._ledger.close(kept)
        unclaimed = listings.keys() - self._ledger.claims.keys()
        for key in unclaimed:
            self._ledger.add(Claim(key, self.incarnation, self.owner, None))
        if swept := len(kept) + len(unclaimed):
            log.info("removing %d records that %r has not declared", swept, self.owner)
