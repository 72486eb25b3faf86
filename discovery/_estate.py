"""One owner's records: inheriting them from the previous process, and sweeping the leftovers."""

import logging
import math
import time

from ._backoff import jitter
from ._claim import Claim
from ._ledger import Ledger
from ._records import Key, covers
from ._settings import Settings
from ._url import Endpoint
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

    def survey(self, listings: dict[Key, Listing], home: Endpoint, now: float) -> bool:
        """Act on what the registry holds. Return whether this began the probation."""
        with self._ledger.changed:
            if first := self._ends_at == math.inf:
                self._ends_at = now + self._probation
            if self.on_probation(now):
                self.inherit(listings, home, now)
                self.survey_at = min(now + self._settings.period, self._ends_at)
            elif not self.closed:
                self._sweep(self._owned(listings))
                self.survey_at = now + jitter(self._settings.audit_interval)
            return first

    def inherit(self, listings: dict[Key, Listing], home: Endpoint, now: float) -> None:
        with self._ledger.changed:
            if self.on_probation(now) and not self.closed:
                self._inherit(self._owned(listings), home)

    def _owned(self, listings: dict[Key, Listing]) -> dict[Key, Listing]:
        return {
            key: listing
            for key, listing in listings.items()
            if covers(self.incarnation, self.owner, listing.record)
        }

    def _inherit(self, listings: dict[Key, Listing], home: Endpoint) -> None:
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
                claim.homes.add(home)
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
