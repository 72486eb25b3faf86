"""A balancer's state in one process."""

import functools
import itertools
import logging
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from .._clock import Clock, now
from .._instance import Instance
from .._snapshot import Snapshot
from .outliers import Outliers
from .policy import RAMP_STEPS, Eligible, Policy
from .ring import Ring
from .rotation import rotation

log = logging.getLogger("discovery")


@attrs.define
class Plan:
    """How to share out requests, until the snapshot changes or `expires_at` comes."""

    snapshot: Snapshot[Instance]
    eligible: Eligible
    tiers: list[dict[str, Instance]]
    best: tuple[Instance, ...]
    pick: Callable[[], int]
    """The index in `best` for the next request."""
    expires_at: float
    ring: Ring | None = None


class Traffic:
    """Selecting reads an immutable plan, and takes the lock only to make the next one."""

    def __init__(self, policy: Policy, outliers: Outliers, clock: Clock = now) -> None:
        self.in_flight: dict[str, int] = {}
        self._policy = policy
        self._outliers = outliers
        self._clock = clock
        self._lock = threading.RLock()
        self.latest: Plan | None = None
        self._ring: Ring | None = None
        self._arrivals: dict[str, float] = {}
        # Each worker starts somewhere else, or all would send their first request to one instance.
        self._turns = itertools.count(random.SystemRandom().randrange(2**20))

    def plan(self, snapshot: Snapshot[Instance]) -> Plan:
        plan = self.latest
        if plan is None or not self._holds(plan, snapshot):
            with self._lock:
                plan = self.latest
                if plan is None or not self._holds(plan, snapshot):
                    plan = self.latest = self._make_plan(snapshot, plan)
        return plan

    @property
    def eligible(self) -> dict[str, Instance]:
        return self.latest.eligible.by_address if self.latest else {}

    def by_key(self, plan: Plan, key: str | bytes) -> Instance:
        instance = plan.tiers[0].get((plan.ring or self._ring_of(plan)).first(key))
        return instance or next(self.fallbacks(plan, key))

    def fallbacks(self, plan: Plan, key: str | bytes) -> Iterator[Instance]:
        for tier in plan.tiers:
            yield from (
                tier[address] for address in self._ring_of(plan).walk(key) if address in tier
            )

    def begin(self, address: str) -> None:
        with self._lock:
            self.in_flight[address] = self.in_flight.get(address, 0) + 1

    def end(self, address: str, *, failed: bool | None) -> None:
        """None says that the outcome is no evidence about the instance."""
        ejected_for = 0.0
        with self._lock:
            self.in_flight[address] -= 1
            if not self.in_flight[address]:
                del self.in_flight[address]
            if failed is False:
                self._outliers.succeeded(address, self._clock())
            elif failed and self.latest and address in self.eligible:
                ejected_for = self._outliers.failed(address, self._clock())
                if ejected_for:
                    self.latest.expires_at = -math.inf
        if ejected_for:
            log.warning("%s keeps failing, and is ejected for %g s", address, ejected_for)

    def _holds(self, plan: Plan, snapshot: Snapshot[Instance]) -> bool:
        timeless = plan.expires_at == math.inf
        return plan.snapshot is snapshot and (timeless or self._clock() < plan.expires_at)

    def _ring_of(self, plan: Plan) -> Ring:
        """Ejection, zones and slow start leave it alone, so it is the same in every process."""
        if plan.ring is None:
            with self._lock:
                if plan.ring is None:
                    by_address = plan.eligible.by_address
                    weights = {address: each.weight for address, each in by_address.items()}
                    plan.ring = self._ring = Ring(weights, self._ring)
        return plan.ring

    def _make_plan(self, snapshot: Snapshot[Instance], old: Plan | None) -> Plan:
        moment = self._clock()
        if old and old.snapshot is snapshot:
            eligible, ring = old.eligible, old.ring
        else:
            eligible, ring = self._policy.eligible(snapshot, old.eligible if old else None), None
            self._outliers.keep_only(eligible.by_address)
            if self._policy.slow_start and old:
                newcomers = eligible.by_address.keys() - old.eligible.by_address.keys()
                self._arrivals.update(dict.fromkeys(newcomers, moment))
        ejected = self._outliers.ejected(moment)
        tiers = self._policy.tiers(eligible.by_address, ejected)
        weights, ramp_at = self._weigh(tiers[0], moment)
        pick: Callable[[], int] = rotation(weights, self._turns).__next__
        if self._policy.least_requests:
            pick = functools.partial(_least_busy, pick, list(tiers[0]), weights, self.in_flight)
        expires_at = min([ramp_at, *ejected.values()])
        return Plan(snapshot, eligible, tiers, tuple(tiers[0].values()), pick, expires_at, ring)

    def _weigh(self, tier: dict[str, Instance], moment: float) -> tuple[list[int], float]:
        ramps = {address: self._policy.ramp(at, moment) for address, at in self._arrivals.items()}
        shares = {address: share for address, (share, _) in ramps.items() if share < RAMP_STEPS}
        self._arrivals = {address: self._arrivals[address] for address in shares}
        if not shares:
            return [each.weight for each in tier.values()], math.inf
        weights = [each.weight * shares.get(address, RAMP_STEPS) for address, each in tier.items()]
        return weights, min(at for _, at in ramps.values())


def _least_busy(
    in_turn: Callable[[], int],
    addresses: Sequence[str],
    weights: Sequence[int],
    in_flight: Mapping[str, int],
) -> int:
    """Ties go by round robin, so that weights count even when nothing is in flight."""
    start = best = in_turn()
    least = math.inf
    for index in range(start - len(addresses), start):
        load = in_flight.get(addresses[index], 0) / weights[index]
        if load < least:
            best, least = index, load
            if not load:
                break
    return best
