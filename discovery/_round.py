"""One pass of making the registry say what the claims want."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ._claim import Action, Claim, decide
from ._clock import now
from ._endpoints import Link
from ._errors import AccessDenied, Refused, SessionExpired
from ._ledger import Ledger
from ._records import Record
from .backend import AgentConnection, Listing


class Step(NamedTuple):
    action: Action
    claim: Claim
    wanted: Record | None
    listing: Listing | None


class Round:
    """Reads what is listed and mends what differs. A renewed lease does not show that its keys
    still exist, so nothing is taken on trust.
    """

    def __init__(
        self, ledger: Ledger, link: Link, claims: list[Claim], session: str | None
    ) -> None:
        self._ledger = ledger
        self._link = link
        self._session = session
        self.steps: dict[Claim, Step] = {}
        """Those that have neither failed nor been put off."""
        try:
            self._plan(claims)
        except AccessDenied:  # one forbidden service must not cost the others their round
            for name in {claim.key[0] for claim in claims}:
                self._plan_service([claim for claim in claims if claim.key[0] == name])

    def withdraw(self) -> None:
        for action, claim, _, listing in list(self.steps.values()):
            if action is Action.WITHDRAW and listing:
                with self._requesting(claim):
                    self._link.connection.withdraw(claim.key, listing)

    def send_heartbeats(self, agent: AgentConnection) -> None:
        """Also for records that wait to be rewritten, which might otherwise expire first."""
        for action, claim, wanted, listing in list(self.steps.values()):
            if wanted and listing and listing.alive and action is not Action.STAND_BY:
                claim.homes.add(self._link.endpoint)
                with self._requesting(claim):
                    agent.heartbeat(wanted)

    def publish(self, until: float) -> None:
        """Write for a limited time, so that hundreds of new records cost no heartbeat."""
        connection = self._link.connection
        for action, claim, wanted, listing in list(self.steps.values()):
            if action is not Action.PUBLISH or wanted is None:
                continue
            if claim.wanted != wanted or now() > until:
                self._put_off(claim)
                continue
            with self._requesting(claim):
                claim.homes.add(self._link.endpoint)
                if not connection.publish(wanted, self._session, listing):
                    self._put_off(claim)

    def take_writes(self) -> list[Claim]:
        """Take out the claims that need a write, because none can be made."""
        writes = [claim for claim, step in self.steps.items() if step.action is Action.PUBLISH]
        for claim in writes:
            del self.steps[claim]
        return writes

    def _plan(self, claims: list[Claim]) -> None:
        listings = self._link.connection.listings([claim.key for claim in claims])
        for claim in claims:
            wanted, listing = claim.wanted, listings.get(claim.key)
            if not claim.released:
                action = decide(claim, wanted, listing, self._session)
                self.steps[claim] = Step(action, claim, wanted, listing)

    def _plan_service(self, claims: list[Claim]) -> None:
        try:
            self._plan(claims)
        except AccessDenied as error:
            for claim in claims:
                if claim.instance is None and not claim.homes:  # closed, and never written
                    self.steps[claim] = Step(Action.NOTHING, claim, None, None)
                else:
                    self._ledger.fail([claim], error, hidden=False)

    def _put_off(self, claim: Claim) -> None:
        del self.steps[claim]
        self._ledger.touch(claim)

    @contextlib.contextmanager
    def _requesting(self, claim: Claim) -> Iterator[None]:
        """Keep one record's trouble from the others."""
        try:
            yield
        except (AccessDenied, Refused, SessionExpired) as error:
            del self.steps[claim]
            self._ledger.fail([claim], error, hidden=True)
        self._ledger.progress_at = now()
