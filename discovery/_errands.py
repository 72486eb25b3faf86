"""Requests to agents other than the current one. Those may be frozen, so these run in the pool."""

import contextlib
import functools
import threading

from ._callbacks import CallbackPool
from ._claim import Claim
from ._clock import now
from ._endpoints import Endpoints
from ._errors import DiscoveryError
from ._estate import Estate
from ._ledger import Ledger
from ._records import Key
from ._timer import Timer
from ._url import Endpoint


class Errands:
    def __init__(
        self, ledger: Ledger, endpoints: Endpoints, ttl: float, timer: Timer, pool: CallbackPool
    ) -> None:
        self._ledger = ledger
        self._endpoints = endpoints
        self._ttl = ttl
        self._timer = timer
        self._pool = pool
        self._tidying = threading.Lock()
        self._strays: dict[Endpoint, dict[Key, Claim]] = {}

    def survey_others(self, here: Endpoint, estate: Estate) -> None:
        """The previous process may have moved to another agent, and left its records there."""
        for endpoint in self._endpoints.all:
            if endpoint != here:
                self._pool.submit(functools.partial(self._survey, endpoint, estate))

    def abandon_other_homes(self, here: Endpoint, claim: Claim) -> None:
        """Have the claim's copies taken off the other agents, as soon as those answer."""
        with self._ledger.changed:
            others, claim.homes = claim.homes - {here}, claim.homes & {here}
            for endpoint in others:
                self._strays.setdefault(endpoint, {})[claim.key] = claim
        if others:
            self._tidy_soon()

    def _survey(self, endpoint: Endpoint, estate: Estate) -> None:
        with contextlib.suppress(DiscoveryError), self._endpoints.visit(endpoint) as link:
            estate.inherit(link.connection.all_listings(), endpoint, now())

    def _tidy_soon(self) -> None:
        self._pool.submit(self._tidy)

    def _tidy(self) -> None:
        if self._tidying.acquire(blocking=False):
            try:
                for endpoint in list(self._strays):
                    with contextlib.suppress(DiscoveryError):
                        self._tidy_agent(endpoint)
            finally:
                self._tidying.release()
        if any(list(self._strays.values())):
            self._timer.after(self._ttl / 2, self._tidy_soon)

    def _tidy_agent(self, endpoint: Endpoint) -> None:
        strays = self._strays[endpoint]
        if not (claims := dict(strays)):
            return
        with self._endpoints.visit(endpoint) as link:
            listings = link.connection.listings(claims)
            for key, claim in claims.items():
                current = self._ledger.claims.get(key)
                has_returned = current is not None and endpoint in current.homes
                if claim.owns(listings.get(key)) and not has_returned:
                    link.connection.withdraw(key, listings[key])
                del strays[key]
