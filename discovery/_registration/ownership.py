"""One owner's records: inheriting them from the previous process, and sweeping the leftovers."""

import logging
import math
import time

from .._config import Endpoint, Settings
from .._formats import Key, Record, covers
from .._threads import jitter
from ..backend import Listing
from .desired import DesiredState
from .record import DesiredRecord, Stage, outranking

log = logging.getLogger("discovery")


class Ownership:
    """A registrar's state in one registry. The desired state's lock guards it.

    A *scan* reads all listings to find the owner's records that are no newer than this process.
    Only those are touched: they are kept during the probation, and then removed if undeclared.
    """

    def __init__(
        self, owner: str, probation: float, desired: DesiredState, settings: Settings
    ) -> None:
        self.owner = owner
        self.incarnation = time.time_ns()
        self.scan_at = -math.inf
        self.closed = False
        self._probation = probation
        self._probation_ends_at = math.inf if probation else -math.inf  # set by the first scan
        self._desired = desired
        self._settings = settings
        self._deregistered: set[Key] = set()
        self._has_scanned = False

    def on_probation(self, now: float) -> bool:
        return now < self._probation_ends_at

    def end_probation(self) -> None:
        with self._desired.changed:
            self._probation_ends_at = self.scan_at = -math.inf

    def deregister(self, key: Key, now: float) -> list[DesiredRecord]:
        """Remove a record, whether or not a scan has found it yet. Return what to wait for."""
        with self._desired.changed:
            if self.on_probation(now):
                self._deregistered.add(key)
            self._desired.want_absent(key, self.incarnation, self.owner)
            record = self._desired.get(key)
            records = [record] if record and record.owner == self.owner else []
            self._desired.close(records)
            return records

    def close(self, *, deregister: bool) -> list[DesiredRecord]:
        """Hand the records that are to stay over to the next process, and return them."""
        with self._desired.changed:
            self.closed = True
            staying = [
                record
                for record in self._desired.owned_by(self.owner)
                if record.instance
                and record.healthy is not False
                and not (deregister and record.stage is Stage.DECLARED)
            ]
            self._desired.release(staying)
            return staying

    def scanned(self, listings: dict[Key, Listing], endpoint: Endpoint, now: float) -> bool:
        """Inherit or remove the records that a scan has found. Return whether it was the first."""
        with self._desired.changed:
            first, self._has_scanned = not self._has_scanned, True
            if self._probation_ends_at == math.inf:
                self._probation_ends_at = now + self._probation
            self.inherit(listings, endpoint, now, first=first)
            if self.on_probation(now):
                self.scan_at = min(now + self._settings.period, self._probation_ends_at)
            elif not self.closed:
                self._sweep(listings)
                self.scan_at = now + jitter(self._settings.audit_interval)
            return first

    def scan_refused(self, now: float) -> None:
        self.scan_at = now + self._settings.audit_interval

    def inherit(
        self, listings: dict[Key, Listing], endpoint: Endpoint, now: float, *, first: bool
    ) -> None:
        """Keep earlier processes' live records alive: after probation, only the declared ones.

        `first` says that these listings are the first from this endpoint.
        """
        with self._desired.changed:
            if self.closed:
                return
            if first:
                self._outrank(listings)
            for key, found in self._owned(listings).items():
                earlier = found.incarnation != self.incarnation and listings[key].alive
                record = self._desired.get(key)
                declared = record and record.stage is Stage.DECLARED
                spared = self.on_probation(now) and key not in self._deregistered
                if earlier and (declared or spared):
                    self._desired.inherit(found, self.incarnation, endpoint)

    def _outrank(self, listings: dict[Key, Listing]) -> None:
        records = (each.record for each in listings.values())
        owned = [record for record in records if record and record.owner == self.owner]
        incarnation = outranking(self.incarnation, owned, time.time_ns())
        if incarnation != self.incarnation:
            log.warning("taking over the records of %r, which are dated in the future", self.owner)
            self.incarnation = incarnation
            self._desired.renumber(self.owner, incarnation)

    def _owned(self, listings: dict[Key, Listing]) -> dict[Key, Record]:
        return {
            key: listing.record
            for key, listing in listings.items()
            if listing.record and covers(self.incarnation, self.owner, listing.record)
        }

    def _sweep(self, listings: dict[Key, Listing]) -> None:
        self._deregistered.clear()
        records = self._desired.owned_by(self.owner)
        undeclared = [record for record in records if record.stage is Stage.ON_PROBATION]
        self._desired.close(undeclared)
        unknown = [key for key in self._owned(listings) if not self._desired.get(key)]
        for key in unknown:
            self._desired.want_absent(key, self.incarnation, self.owner)
        if swept := len(undeclared) + len(unknown):
            log.info("removing %d records that %r has not declared", swept, self.owner)
