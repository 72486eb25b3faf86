"""A balancer's state in one process: its plan, the requests in flight, and the ejections."""

import functools
import itertools
import logging
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType

import attrs

from .._model import Instance, Snapshot
from .._threads import now
from .explanation import Standing
from .outage import Outage
from .outliers import Outliers
from .policy import RAMP_STEPS, Eligible, Policy
from .ring import Ring
from .rotation import rotation
from .supply import Counters

log = logging.getLogger("discovery")

BRIDGE_STEP = 1.0  # seconds for which a plan that bridges an outage holds


@attrs.frozen
class Plan:
    """How to share out requests, until the snapshot changes or `expires_at` comes."""

    snapshot: Snapshot[Instance]
    eligible: Eligible
    outage: Outage | None
    """Set if the snapshot has nothing to select, and `eligible` is from before this outage."""
    tiers: list[dict[str, Instance]]
    best: tuple[Instance, ...]
    pick: Callable[[], int]
    """The index in `best` for the next request."""
    expires_at: float
    ejected: Mapping[str, float]


class Traffic:
    """Selecting reads an immutable plan, and takes the lock only to make the next one."""

    def __init__(
        self,
        subject: object,
        policy: Policy,
        outliers: Outliers,
        counters: Counters,
        recall: Callable[[], Outage | None] = lambda: None,
    ) -> None:
        self.in_flight: dict[str, int] = {}
        self._subject = subject
        self._counters = counters
        self._failures: dict[str, int] = {}
        self._ejected: Mapping[str, float] = {}
        self._policy = policy
        self._outliers = outliers
        self._recall = recall
        self._listed: Eligible | None = None
        self._lock = threading.RLock()
        self.latest: Plan | None = None
        self._ring: tuple[Eligible, Ring] | None = None
        self.eligible: Mapping[str, Instance] = MappingProxyType({})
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

    def by_key(self, plan: Plan, key: str | bytes) -> Instance:
        built = self._ring  # the first lines of `_ring_of` again, to spare a call
        ring = built[1] if built and built[0] is plan.eligible else self._ring_of(plan)
        instance = plan.tiers[0].get(ring.first(key))
        return instance or next(self.fallbacks(plan, key))

    def fallbacks(self, plan: Plan, key: str | bytes) -> Iterator[Instance]:
        ring = self._ring_of(plan)
        for tier in plan.tiers:
            yield from (tier[address] for address in ring.walk(key) if address in tier)

    def begin(self, address: str, *, retry: bool = False) -> None:
        self._counters.add("requests")
        if retry:
            self._counters.add("retries")
        with self._lock:
            self.in_flight[address] = self.in_flight.get(address, 0) + 1

    def end(self, address: str, *, failed: bool | None) -> None:
        """`failed=None` means that the outcome says nothing about the instance."""
        ejected_for = 0.0
        with self._lock:
            self.in_flight[address] -= 1
            if not self.in_flight[address]:
                del self.in_flight[address]
            if failed is False:
                self._outliers.succeeded(address, now())
            elif failed and self.latest and address in self.eligible:
                self._failures[address] = self._failures.get(address, 0) + 1
                ejected_for = self._outliers.failed(address, now())
                if ejected_for:
                    self._ejected = {**self._ejected, address: now() + ejected_for}
                    self.latest = attrs.evolve(self.latest, expires_at=-math.inf)
        if failed:
            self._counters.add("failures")
        if ejected_for:
            self._counters.add("ejections")
            log.warning(
                "%s: %s keeps failing, and is ejected for %g s", self._subject, address, ejected_for
            )

    def standings(self, plan: Plan) -> list[Standing]:
        with self._lock:
            return [self._standing(plan, instance) for instance in plan.eligible.snapshot.values()]

    def _standing(self, plan: Plan, instance: Instance) -> Standing:
        address, moment = plan.eligible.key_of(instance), now()
        chosen = plan.eligible.by_address.get(address)
        used = chosen == instance and address in plan.tiers[0]
        share = RAMP_STEPS
        if address in self._arrivals:
            share, _ = self._policy.ramp(self._arrivals[address], moment)
        if instance.draining:
            reason = "it is draining"
        elif chosen != instance:
            reason = self._policy.objection(instance) or "another instance has its address"
        elif address in self._ejected:
            reason = f"it is ejected for another {self._ejected[address] - moment:.1f} s"
            if used:
                reason += ", but so are all the others"
        elif not used:
            reason = f"it is not in the zone {self._policy.zone!r}"
        else:
            reason = "it is starting slowly" if share < RAMP_STEPS else ""
        return Standing(
            instance=instance,
            used=used,
            reason=reason,
            weight=instance.weight * share / RAMP_STEPS if used else 0.0,
            in_flight=self.in_flight.get(address, 0),
            failures=self._failures.get(address, 0),
        )

    def _holds(self, plan: Plan, snapshot: Snapshot[Instance]) -> bool:
        lasting = plan.expires_at == math.inf
        return plan.snapshot is snapshot and (lasting or now() < plan.expires_at)

    def _ring_of(self, plan: Plan) -> Ring:
        """The ring has every eligible instance, even ejected ones, so all processes agree on it."""
        if (built := self._ring) and built[0] is plan.eligible:
            return built[1]
        with self._lock:
            if self._ring is None or self._ring[0] is not plan.eligible:
                before, ring = self._ring or (None, None)
                self._ring = plan.eligible, Ring(plan.eligible.weights_since(before), ring)
            return self._ring[1]

    def _make_plan(self, snapshot: Snapshot[Instance], old: Plan | None) -> Plan:
        moment = now()
        eligible, outage = self._find_eligible(snapshot, old)
        if not (old and old.eligible is eligible):
            self.eligible = MappingProxyType(eligible.by_address)
            self._outliers.keep_only(eligible.by_address)
            self._failures = {a: n for a, n in self._failures.items() if a in eligible.by_address}
            if self._policy.slow_start and old:
                newcomers = eligible.by_address.keys() - old.eligible.by_address.keys()
                self._arrivals.update(dict.fromkeys(newcomers, moment))
        before, ejected = self._ejected, self._outliers.ejected(moment)
        self._ejected = ejected
        for address in before.keys() - ejected.keys():
            if address in eligible.by_address:
                log.info("%s: %s is back from its ejection", self._subject, address)
        tiers = self._policy.tiers(eligible.by_address, ejected)
        weights, ramp_at = self._weigh(tiers[0], moment)
        pick: Callable[[], int] = rotation(weights, self._turns).__next__
        if self._policy.least_requests:
            pick = functools.partial(_least_busy, pick, list(tiers[0]), weights, self.in_flight)
        expires_at = min([ramp_at, *ejected.values()])
        if outage:
            expires_at = min(expires_at, outage.forget_at, moment + BRIDGE_STEP)
        elif not eligible.by_address:  # there may yet be an outage to bridge
            expires_at = -math.inf
        best = tuple(tiers[0].values())
        return Plan(snapshot, eligible, outage, tiers, best, pick, expires_at, ejected)

    def _find_eligible(
        self, snapshot: Snapshot[Instance], old: Plan | None
    ) -> tuple[Eligible, Outage | None]:
        if self._listed is None or self._listed.snapshot is not snapshot:
            self._listed = self._policy.eligible(snapshot, self._listed)
        if not self._listed.by_address and (outage := self._recall()):
            if old and old.snapshot is snapshot and old.outage is outage:
                return old.eligible, outage
            # What is listed now wins, so an instance that has returned drained stays so.
            merged = Snapshot({**outage.snapshot, **snapshot}, snapshot.revision)
            if (bridged := self._policy.eligible(merged)).by_address:
                return bridged, outage
        return self._listed, None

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
