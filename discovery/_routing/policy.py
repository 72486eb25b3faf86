"""Which instances a balancer may use, and which of those it prefers now."""

import math
from collections.abc import Callable, Iterable, Mapping

import attrs

from .._instance import Instance

RAMP_STEPS = 10


@attrs.frozen
class Policy:
    tags: frozenset[str]
    meta: Mapping[str, str]
    where: Callable[[Instance], object] | None
    zone: str | None
    slow_start: float

    def eligible(self, instances: Iterable[Instance]) -> dict[str, Instance]:
        """By address. One that is listed twice gets one share, the larger."""
        usable = [instance for instance in instances if not instance.draining]
        if self.tags or self.meta or self.where:
            usable = [instance for instance in usable if self._matches(instance)]
        by_address: dict[str, Instance] = {}
        for instance in usable:
            rival = by_address.setdefault(instance.address, instance)
            if rival is not instance and (instance.weight, rival.id) > (rival.weight, instance.id):
                by_address[instance.address] = instance
        return by_address

    def tiers(
        self, eligible: dict[str, Instance], ejected: Mapping[str, float]
    ) -> list[dict[str, Instance]]:
        """Best first: the preferred zone, the other zones, and the ejected as a last resort."""
        if self.zone is None and not ejected:
            return [eligible]
        tiers: list[dict[str, Instance]] = [{}, {}, {}]
        for address, instance in eligible.items():
            far = self.zone is not None and instance.meta.get("zone") != self.zone
            tiers[2 if address in ejected else far][address] = instance
        return [tier for tier in tiers if tier] or [eligible]

    def ramp(self, arrived_at: float, now: float) -> tuple[int, float]:
        """A newcomer's share in tenths of its weight, and the time at which that next grows."""
        step = self.slow_start / (RAMP_STEPS - 1)
        if now >= arrived_at + self.slow_start:
            return RAMP_STEPS, math.inf
        taken = int((now - arrived_at) / step) + 1
        return taken, arrived_at + taken * step

    def _matches(self, instance: Instance) -> bool:
        return (
            self.tags.issubset(instance.tags)
            and self.meta.items() <= instance.meta.items()
            and (self.where is None or bool(self.where(instance)))
        )
