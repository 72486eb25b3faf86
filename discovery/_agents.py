"""The extra care that records need where one agent holds them, as on Consul."""

import contextlib
import math

from ._claim import Action, Claim
from ._clock import now
from ._endpoints import Endpoints, Link
from ._errors import AccessDenied, DiscoveryError, Overloaded, Refused, Unavailable
from ._ledger import Ledger
from ._records import Key
from ._round import Step
from ._url import Endpoint
from .backend import AgentConnection


class Agents:
    def __init__(self, ledger: Ledger, endpoints: Endpoints, ttl: float) -> None:
        self._ledger = ledger
        self._endpoints = endpoints
        self._ttl = ttl
        self._cut_off_since: float | None = None
        self._missing_since: dict[Claim, float] = {}
        self._tidy_at = -math.inf
        self.strays: dict[Endpoint, dict[Key, Claim]] = {}
        """Copies on agents that were left behind."""

    def confirm(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        """Return the steps whose outcome other clients can see. Only the catalog shows that."""
        listed = [step for step in steps if step.wanted]
        done = [step for step in steps if not step.wanted]
        for step in done:
            self._abandon(step.claim, link.endpoint)
        try:
            catalog = agent.catalog([step.claim.key for step in listed]) if listed else {}
        except (Unavailable, AccessDenied) as error:
            self._ledger.fail([step.claim for step in listed], error, hidden=False)
            self._note_cut_off(link, error)
            return done
        self._cut_off_since = None
        for step in listed:
            claim, seen = step.claim, catalog.get(step.claim.key)
            expected = step.listing.record if step.listing else None
            if step.action is not Action.STAND_BY:
                expected = step.wanted
            if seen is None or seen.record != expected:
                self._nudge(agent, step)
            elif not seen.alive:
                reason = f"the agent at {link.endpoint} has it, but its node is not healthy"
                self._ledger.fail([claim], DiscoveryError(reason), hidden=True)
            else:
                self._evict(link.endpoint, agent, step)
                done.append(step)
        for step in done:
            self._missing_since.pop(step.claim, None)
        return done

    def tidy(self) -> None:
        """Try to clean one agent that was left. It may be frozen, so try seldom."""
        if not self.strays or now() < self._tidy_at:
            return
        endpoint = next(iter(self.strays))
        claims = self.strays.pop(endpoint)
        with self._ledger.changed:  # a claim that has come back to it is no stray
            wanted = self._ledger.claims
            claims = {
                key: claim
                for key, claim in claims.items()
                if key not in wanted or endpoint not in wanted[key].homes
            }
        try:
            with self._endpoints.visit(endpoint) as link:
                for key, listing in link.connection.listings(claims).items():
                    if claims[key].owns(listing):
                        link.connection.withdraw(key, listing)
        except DiscoveryError:
            self.strays[endpoint], self._tidy_at = claims, now() + self._ttl / 2

    def _evict(self, here: Endpoint, agent: AgentConnection, step: Step) -> None:
        """Only now that the new copy is visible do the old ones go."""
        if step.wanted and step.claim.homes - {here}:
            with contextlib.suppress(AccessDenied, Refused):  # they still expire
                agent.evict(step.wanted)
            self._abandon(step.claim, here)

    def _abandon(self, claim: Claim, here: Endpoint) -> None:
        for endpoint in claim.homes - {here}:
            self.strays.setdefault(endpoint, {})[claim.key] = claim
        claim.homes &= {here}

    def _nudge(self, agent: AgentConnection, step: Step) -> None:
        """An agent mends the catalog only about once a minute, unless a record is new to it."""
        claim = step.claim
        if step.action is Action.PUBLISH:
            self._missing_since.pop(claim, None)
        since = self._missing_since.setdefault(claim, now())
        if now() - since > self._ttl / 8 and step.action is Action.KEEP and step.listing:
            agent.withdraw(claim.key, step.listing)
        reason = "the agent has it, but the catalog does not yet"
        self._ledger.fail([claim], DiscoveryError(reason), hidden=True)

    def _note_cut_off(self, link: Link, error: DiscoveryError) -> None:
        """Leave an agent that has lost its servers, but sit out an election."""
        if isinstance(error, Unavailable) and not isinstance(error, Overloaded):
            self._cut_off_since = self._cut_off_since or now()
            if now() - self._cut_off_since >= self._ttl / 2:
                self._cut_off_since = None
                self._endpoints.move_on(link)
