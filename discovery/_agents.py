"""Whether others can see a record that one agent holds, as on Consul. Only the catalog shows it."""

import contextlib
import math

from ._claim import Action
from ._clock import now
from ._endpoints import Endpoints, Link
from ._errands import Errands
from ._errors import AccessDenied, DiscoveryError, Refused, Unavailable
from ._ledger import Ledger
from ._round import Step
from .backend import AgentConnection


class Agents:
    def __init__(self, ledger: Ledger, endpoints: Endpoints, errands: Errands, ttl: float) -> None:
        self._ledger = ledger
        self._endpoints = endpoints
        self._errands = errands
        self._ttl = ttl
        self._cut_off_since: float | None = None

    def confirm(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        """Return the steps whose outcome other clients can see."""
        listed = [step for step in steps if step.wanted]
        done = [step for step in steps if not step.wanted]
        try:
            if listed:
                done += self._visible(link, agent, listed)
                self._cut_off_since = None
        except (Unavailable, AccessDenied) as error:
            self._ledger.fail([step.claim for step in listed], error, hidden=False)
            if isinstance(error, Unavailable):
                self._note_cut_off(link)
        for step in done:
            self._errands.abandon_other_homes(link.endpoint, step.claim)
        return done

    def _visible(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        catalog, visible = agent.catalog([step.claim.key for step in steps]), []
        for step in steps:
            action, claim, wanted, listing = step
            seen = catalog.get(claim.key)
            expected = listing.record if listing and action is Action.STAND_BY else wanted
            if seen is None or seen.record != expected:
                self._nudge(agent, step)
            elif not seen.alive:
                reason = f"the agent at {link.endpoint} has it, but its node is not healthy"
                self._ledger.fail([claim], DiscoveryError(reason), hidden=True)
            else:
                claim.nudge_at = None
                if wanted and claim.homes - {link.endpoint}:  # only now that this copy is visible
                    with contextlib.suppress(AccessDenied, Refused):  # they still expire
                        agent.evict(wanted)
                visible.append(step)
        return visible

    def _nudge(self, agent: AgentConnection, step: Step) -> None:
        """An agent mends the catalog only about once a minute, unless a record is new to it.

        So it is taken off the agent, to be published again. That is done once: if it does not
        help, it may be only this client that cannot see the record.
        """
        action, claim, _, listing = step
        if claim.nudge_at is None:
            claim.nudge_at = now() + self._ttl / 8
        elif now() >= claim.nudge_at and action is Action.KEEP and listing:
            claim.nudge_at = math.inf
            agent.withdraw(claim.key, listing)
        reason = "the agent has it, but the catalog does not yet"
        self._ledger.fail([claim], DiscoveryError(reason), hidden=True)

    def _note_cut_off(self, link: Link) -> None:
        """Leave an agent that has lost its servers, but sit out an election."""
        self._cut_off_since = self._cut_off_since or now()
        if now() - self._cut_off_since >= self._ttl / 2:
            self._cut_off_since = None
            self._endpoints.move_on(link)
