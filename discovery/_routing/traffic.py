"""A balancer's state in one process: its plan, and the health that the plan is made from."""

import collections
import functools
import itertools
import logging
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import attrs

from .._model import Instance, Snapshot
from .._threads import now
from .eligible import Eligible, find_eligible, with_ports
from .explanation import Standing, standings
from .health import Health
from .lanes import Lane, divide
from .outage import Outage
from .plan import Plan
from .ring import Ring, group_for
from .rotation import Rotation, rotation
from .rules import RAMP_STEPS, WHOLE, Rules
from .supply import Counters

log = logging.getLogger("discovery")

BRIDGE_STEP = 1.0  # seconds until a plan with instances from before an outage is made again


def _new_turns() -> Iterator[int]:
    """Count turns from a random start, so that workers do not all begin with the same instance."""
    return itertools.count(random.SystemRandom().randrange(2**20))


class Traffic:
    """Makes plans and counts attempts. Selecting takes the lock only to replan or if `is_wary`."""

    def __init__(
        self,
        subject: object,
        rules: Rules,
        counters: Counters,
        recall: Callable[[Rules], Outage | None] = lambda rules: None,
        has_fallback: Callable[[], bool] = bool,
    ) -> None:
        self.rules = rules
        self.latest: Plan | None = None
        self.eligible: Mapping[str, Instance] = MappingProxyType({})
        self.in_flight: dict[str, int] = {}
        self.is_wary = False
        """Whether an instance may have to be skipped, so that each pick must ask `Health`."""
        self.steady: Plan | None = None
        """`latest` if it never expires and `is_wary` is false, to spare `select()` both checks."""
        self._subject = subject
        self._counters = counters
        self._recall = recall
        self._has_fallback = has_fallback
        self._lock = threading.RLock()
        self._health = Health(counters, self._skip_a_turn)
        self._listed: Eligible | None = None
        self._ring: tuple[Eligible, Ring] | None = None
        self._arrivals: dict[str, float] = {}
        self._turns: dict[object, Iterator[int]] = collections.defaultdict(_new_turns)

    def update(self, changes: Mapping[str, Any]) -> Rules:
        with self._lock:
            self.rules, self._listed = self.rules.updated(changes), None
            self._expire_plan()
            return self.rules

    # Selecting

    def plan(self, snapshot: Snapshot[Instance]) -> Plan:
        plan = self.latest
        if plan is None or not _holds(plan, snapshot):
            with self._lock:
                plan = self.latest
                if plan is None or not _holds(plan, snapshot):
                    plan = self.latest = self._make_plan(snapshot, plan)
                    self._take_in_changes()
            self._log_news()
        return plan

    def pick_warily(self, plan: Plan) -> Instance:
        with self._lock:
            instance = plan.pick_admitted(functools.partial(self._health.admits, now()))
            self._take_in_changes()
        self._log_news()
        return instance

    def candidates(self, plan: Plan, key: str | bytes | None) -> Iterator[Instance]:
        if key is not None:
            return self.for_key(plan, key)
        first = self.pick_warily(plan) if self.is_wary else plan.pick()
        # Most calls need only the first, and so never pay for making and closing a generator.
        rest = map(plan.after, [first], [self._health.is_avoided])
        return itertools.chain([first], itertools.chain.from_iterable(rest))

    def by_key(self, plan: Plan, key: str | bytes) -> Instance:
        built = self._ring  # the first lines of `_ring_of` again, to spare a call
        ring = built[1] if built and built[0] is plan.eligible else self._ring_of(plan)
        return plan.home.get(ring.first(key)) or next(self.for_key(plan, key))

    def for_key(self, plan: Plan, key: str | bytes) -> Iterator[Instance]:
        group, present = group_for(key, self.rules.group_shares()), plan.group_shares()
        if not present.get(group):  # the key goes where that group's share has gone
            group = None if present.get(None) else group_for(key, present, draw="again")
        return plan.for_key(group, functools.partial(self._ring_of(plan).walk, key))

    # Attempts

    def begin(self, address: str, moment: float, is_retry: bool, is_timed: bool) -> None:
        self._counters.add("requests")
        if is_retry:
            self._counters.add("retries")
        health = self._health
        with self._lock:
            count = self.in_flight[address] = self.in_flight.get(address, 0) + 1
            if count > 1:
                self.is_wary, self.steady = True, None
            if is_timed:
                health.backlog.began(address)
            if address in health.peers.suspects:
                health.peers.began_trial(address, moment)

    def answered(self, address: str, delay: float, moment: float) -> None:
        with self._lock:
            self._health.backlog.ended(address, delay, moment, is_answered=True)

    def end(
        self,
        address: str,
        delay: float | None,
        was_waiting: bool,
        moment: float,
        ok: bool | None,
        may_eject: bool,
    ) -> None:
        """Record the end of an attempt. `delay` is the time to its answer, or None if not timed."""
        health = self._health
        with self._lock:
            if count := self.in_flight.pop(address) - 1:
                self.in_flight[address] = count
            if was_waiting and delay is not None:
                health.backlog.ended(address, delay, moment, ok or not may_eject)
            if (plan := self.latest) and address in plan.eligible.by_address:
                health.compare(address, ok, delay, moment, plan.in_use)
                if ok and address in health.ejections.histories:
                    health.ejections.succeeded(address, moment)
                elif ok is False and may_eject:
                    lanes = [each.lane for each in plan.rotations]
                    has_standby = not all(lane.share for lane in lanes) or self._has_fallback()
                    health.consider_ejecting(address, self.rules, lanes, has_standby, moment)
            if self.is_wary or health.has_changed:
                self._take_in_changes()
        if ok is False:
            self._counters.add("failures")
        if health.news:
            self._log_news()

    # Reporting

    def standings(self, plan: Plan) -> list[Standing]:
        with self._lock:
            return standings(plan, self.rules, self._health, self.in_flight, self._arrivals, now())

    def avoided(self) -> dict[str, str]:
        """Return each avoided address with a one-word reason, such as "slow" or "ejected"."""
        with self._lock:
            faults = {a: fault.name.lower() for a, fault in self._health.suspects.items()}
            return faults | dict.fromkeys(self._health.ejections.ejected(now()), "ejected")

    def _take_in_changes(self) -> None:
        backlog = self._health.backlog
        self.is_wary = backlog.total > len(backlog.waiting) or bool(self._health.peers.suspects)
        if self._health.has_changed:
            self._expire_plan()
        lasts = self.latest is not None and self.latest.expires_at == math.inf
        self.steady = self.latest if lasts and not self.is_wary else None

    def _log_news(self) -> None:
        """Log the changes in health. Call it without the lock, as a log handler may be slow."""
        while True:
            try:
                level, line = self._health.news.popleft()
            except IndexError:
                return
            log.log(level, "%s: %s", self._subject, line)

    # Planning

    def _expire_plan(self) -> None:
        self._health.has_changed, self.steady = False, None
        if self.latest:
            self.latest = attrs.evolve(self.latest, expires_at=-math.inf)

    def _skip_a_turn(self) -> None:
        """Shift the rotation by one turn, so that a pattern in the requests blames no instance.

        If every fifth request is bad, all of those would otherwise go to one of five instances.
        """
        for turns in self._turns.values():
            next(turns)

    def _ring_of(self, plan: Plan) -> Ring:
        """Return the hash ring. It has the ejected instances too, so all processes agree on it."""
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
            self._take_in_members(eligible, old, moment)
        working = eligible.by_address
        ejected = self._health.ejected(working, moment)
        if 0 < len(ejected) < len(working):
            working = {address: each for address, each in working.items() if address not in ejected}
        suspects, (ramps, ramp_at) = self._health.suspects, self._ramps(moment)
        lanes = divide(self.rules, working, suspects)
        rotations = [self._rotation(lane, ramps, suspects) for lane in lanes]
        expires_at = min([ramp_at, *ejected.values()])
        if outage:
            expires_at = min(expires_at, outage.forget_at, moment + BRIDGE_STEP)
        elif not working:  # there may yet be an outage to bridge
            expires_at = -math.inf
        shares = [round(lane.share * WHOLE) for lane in lanes]
        next_rotation = map(rotations.__getitem__, rotation(shares, self._turns["lanes"])).__next__
        pick = rotations[0].pick_any if len(rotations) == 1 else lambda: next_rotation().pick_any()
        return Plan(
            snapshot=snapshot,
            eligible=eligible,
            outage=outage,
            rotations=rotations,
            next_rotation=next_rotation,
            pick=pick,
            home=lanes[0].members if lanes and not self.rules.split else {},
            ejected=ejected,
            expires_at=expires_at,
            in_use=sum(len(lane.members) for lane in lanes if lane.share),
        )

    def _find_eligible(
        self, snapshot: Snapshot[Instance], old: Plan | None
    ) -> tuple[Eligible, Outage | None]:
        has_same_input = self._listed is not None and self._listed.snapshot is snapshot
        if self._listed is None or not has_same_input:
            self._listed = find_eligible(self.rules, snapshot, self._listed)
        if not self._listed.by_address and (outage := self._recall(self.rules)):
            if has_same_input and old and old.outage == outage:
                return old.eligible, outage
            # What is listed now wins, so an instance that has returned drained stays so.
            listed = {each.address for each in snapshot.values()}
            missing = {k: each for k, each in outage.snapshot.items() if each.address not in listed}
            merged = Snapshot({**missing, **snapshot}, snapshot.revision)
            if (bridged := find_eligible(self.rules, merged)).by_address:
                return bridged, outage
        return self._listed, None

    def _take_in_members(self, eligible: Eligible, old: Plan | None, moment: float) -> None:
        @functools.cache
        def listed() -> set[str]:
            instances = list(eligible.snapshot.values())
            return {each.address for each in instances}.union(map(with_ports, instances))

        self.eligible = MappingProxyType(eligible.by_address)
        # What is known of an instance outlasts a filter or a drain, but not its record.
        self._health.keep_only(lambda address: address in self.eligible or address in listed())
        self._health.limit_suspects(len(self.eligible) // 2)
        if self.rules.slow_start and old:
            newcomers = eligible.by_address.keys() - old.eligible.by_address.keys()
            self._arrivals.update(dict.fromkeys(newcomers, moment))

    def _ramps(self, moment: float) -> tuple[dict[str, int], float]:
        """Return the slow-start weights of new instances in tenths, and when one next grows."""
        ramps = {address: self.rules.ramp(at, moment) for address, at in self._arrivals.items()}
        tenths = {address: share for address, (share, _) in ramps.items() if share < RAMP_STEPS}
        self._arrivals = {address: self._arrivals[address] for address in tenths}
        return tenths, min((at for _, at in ramps.values()), default=math.inf)

    def _rotation(self, lane: Lane, ramps: dict[str, int], suspects: Mapping[str, Any]) -> Rotation:
        if ramps:
            weights = [each.weight * ramps.get(a, RAMP_STEPS) for a, each in lane.members.items()]
        else:
            weights = [each.weight for each in lane.members.values()]
        in_flight = self.in_flight if self.rules.strategy == "least_requests" else None
        return Rotation(lane, weights, self._turns[lane.group, lane.is_near], suspects, in_flight)


def _holds(plan: Plan, snapshot: Snapshot[Instance]) -> bool:
    return plan.snapshot is snapshot and now() < plan.expires_at
