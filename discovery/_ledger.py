"""A client's claims: what the application declares, and the keeper's thread acts on."""

import logging
import threading
from collections.abc import Callable, Collection

from ._claim import Claim
from ._clock import now
from ._errors import AccessDenied, DiscoveryError
from ._records import Key, Record

log = logging.getLogger("discovery")


class Ledger:
    """`changed` guards the claims, is re-entrant, and is never held during a request."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.changed = threading.Condition()
        self.claims: dict[Key, Claim] = {}
        self.progress_at = 0.0
        """When the registry last answered the keeper."""
        self._wake = wake

    def add(self, claim: Claim) -> None:
        """Enter a claim, in place of a closed one whose withdrawal it may overtake."""
        with self.changed:
            if closed := self.claims.get(claim.key):
                claim.homes = closed.homes
                same = closed.owner is claim.owner is None
                claim.incarnation = (
                    closed.incarnation if same else max(closed.incarnation, claim.incarnation)
                )
            self.claims[claim.key] = claim
            self.touch(claim)

    def touch(self, claim: Claim) -> None:
        with self.changed:
            claim.dirty = True
            self.changed.notify_all()
        self._wake()

    def take(self, *, everything: bool) -> list[Claim]:
        with self.changed:
            claims = [claim for claim in self.claims.values() if everything or claim.dirty]
            for claim in claims:
                claim.dirty = False
            return claims

    def of(self, owner: str) -> list[Claim]:
        with self.changed:
            return [claim for claim in self.claims.values() if claim.owner == owner]

    def close(self, claims: Collection[Claim]) -> None:
        with self.changed:
            for claim in claims:
                if claim.instance is not None:
                    claim.close()
                    self.touch(claim)

    def release(self, claims: Collection[Claim]) -> None:
        with self.changed:
            for claim in claims:
                claim.released = True
                claim.close()
                del self.claims[claim.key]
            self.changed.notify_all()

    def await_withdrawal(self, claims: Collection[Claim], patience: float, limit: float) -> float:
        """Wait while the registry keeps answering, but at most about `limit` seconds.

        Return the time at which patience runs out.
        """
        started = now()
        with self.changed:
            while True:
                deadline = max(started, min(self.progress_at, started + limit)) + patience
                waiting = any(
                    self.claims.get(claim.key) is claim
                    and not isinstance(claim.error, AccessDenied)
                    for claim in claims
                )
                if not waiting or now() >= deadline:
                    return deadline
                self.changed.wait(deadline - now())

    def settle(self, claim: Claim, record: Record | None, at: float, *, superseded: bool) -> None:
        """Note that at the time `at` the registry said what the claim wanted: `record`."""
        with self.changed:
            news = claim.error or (claim.confirmed, claim.superseded) != (record, superseded)
            claim.confirmed, claim.confirmed_at = record, at
            claim.superseded, claim.error = superseded, None
            if record is None and claim.instance is None and self.claims.get(claim.key) is claim:
                del self.claims[claim.key]
            self.changed.notify_all()
        if news:
            state = "withdrawn" if record is None else "superseded" if superseded else "visible"
            log.info("%s is %s", claim, state)

    def fail(self, claims: Collection[Claim], error: DiscoveryError, *, hidden: bool) -> None:
        """Note an error. `hidden` says that others are known not to see these records."""
        with self.changed:
            news = [claim for claim in claims if claim.error is None]
            for claim in claims:
                claim.error, claim.dirty = error, True
                if hidden:
                    claim.confirmed = None
            self.changed.notify_all()
        if news:
            more = f" and {len(news) - 1} more" if len(news) > 1 else ""
            log.warning("registering %s%s: %s", news[0], more, error)
