"""A balancer's second tier: the instances that only a fallback registry lists."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import attrs

from .._model import Instance
from .._threads import PerProcess
from .explanation import Standing
from .plan import Plan
from .supply import Supply
from .traffic import Traffic

log = logging.getLogger("discovery")


class Tier(NamedTuple):
    traffic: Traffic
    plan: Plan


class Fallback:
    """Keeps a separate `Traffic` for the fallback's instances, which are no peers of the others."""

    def __init__(self, supply: Supply, make: Callable[[], Traffic]) -> None:
        self.traffic: PerProcess[Traffic] = PerProcess(lambda parent: make())
        self._supply = supply
        self._is_in_use = False
        supply.traffics[self.traffic] = None

    def tier(self) -> Tier:
        traffic = self.traffic.get()
        return Tier(traffic, traffic.plan(self._supply.reserve()))

    def choose(self, main: Tier) -> Tier:
        """The tier that gets the requests now."""
        chosen = main
        if main.plan.is_spent and (other := self.tier()).plan.rotations:
            chosen = main if other.plan.is_spent and main.plan.rotations else other
        if self._is_in_use is (chosen is main):
            self._is_in_use = chosen is not main
            if self._is_in_use:
                log.warning("%s has no usable instance: using the fallback", self._supply.target)
            else:
                log.info("%s no longer uses the fallback", self._supply.target)
        return chosen

    def traffic_for(self, instance: Instance, main: Traffic) -> Traffic:
        plan = (traffic := self.traffic.get()).latest
        is_ours = plan and plan.eligible.by_address.get(plan.eligible.key_of(instance)) is instance
        return traffic if is_ours else main

    def standings(self, main: Tier, chosen: Tier) -> list[Standing]:
        """Return the standings of the instances in the tier that is not in use."""
        traffic, plan = self.tier() if chosen is main else main
        reason = "it is in the fallback" if chosen is main else ""
        return [
            attrs.evolve(each, used=False, weight=0.0, reason=each.reason or reason)
            for each in traffic.standings(plan)
        ]
