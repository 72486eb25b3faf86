"""Which instances a balancer may use, and which of those it prefers now."""

import math
from collections.abc import Callable, Iterable, Mapping

import attrs

from .._model import Instance, Snapshot, difference

RAMP_STEPS = 10


@attrs.frozen
class Eligible:
    """The instances of a snapshot that may be used."""

    snapshot: Snapshot[Instance]
    by_address: dict[str, Instance]
    """Where instances share an address and differ in their named ports, those follow it."""
    has_duplicates: bool
    """Whether an address is listed twice. With the same ports it gets one share, the larger."""
    lineage: object = attrs.field(factory=object, eq=False)
    """The same for results that were patched from each other."""

    def key_of(self, instance: Instance) -> str:
        """Its key in `by_address`, by which its requests are counted too."""
        if self.has_duplicates and (key := _with_ports(instance)) in self.by_address:
            return key
        return instance.address

    def weights_since(self, before: "Eligible | None") -> dict[str, int]:
        """By address: all that may differ from those `before`, with 0 for one that has left."""
        if before is None:
            return {address: each.weight for address, each in self.by_address.items()}
        addresses: set[str] = set()
        if before.lineage is not self.lineage:  # `where=` was asked anew about every instance
            addresses = before.by_address.keys() | self.by_address.keys()
        elif change := difference(before.snapshot, self.snapshot):
            olds = (before.snapshot[key] for key in (*change.removed, *change.updated))
            addresses = {
                i.address for i in (*olds, *change.added.values(), *change.updated.values())
            }
        return {a: each.weight if (each := self.by_address.get(a)) else 0 for a in addresses}


@attrs.frozen
class Policy:
    tags: frozenset[str]
    meta: Mapping[str, str]
    where: Callable[[Instance], object] | None
    zone: str | None
    slow_start: float
    least_requests: bool = False
    port: str | None = None

    def eligible(self, snapshot: Snapshot[Instance], before: Eligible | None = None) -> Eligible:
        """With `before`, the result for an earlier snapshot, only the difference is looked at."""
        if before and not before.has_duplicates and (patched := self._patch(before, snapshot)):
            return patched
        usable = self._usable(snapshot.values())
        by_address = _heaviest((each.address, each) for each in usable)
        if has_duplicates := len(by_address) < len(usable):
            others = [each for each in usable if each.ports != by_address[each.address].ports]
            by_address |= _heaviest((_with_ports(each), each) for each in others)
        return Eligible(snapshot, by_address, has_duplicates)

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

    def objection(self, instance: Instance) -> str | None:
        """Why the filters leave it out, if they do."""
        if not self.tags.issubset(instance.tags):
            return f"it lacks the tag {min(self.tags.difference(instance.tags))!r}"
        if self.port and self.port not in instance.ports:
            return f"it has no port named {self.port!r}"
        for key, value in self.meta.items():
            if instance.meta.get(key) != value:
                return f"its meta {key!r} is not {value!r}"
        return "where= is false for it" if self.where and not self.where(instance) else None

    def _patch(self, before: Eligible, snapshot: Snapshot[Instance]) -> Eligible | None:
        """Apply the difference to `before`. Return None if an address would be listed twice."""
        by_address = before.by_address.copy()
        if change := difference(before.snapshot, snapshot):
            olds = [before.snapshot[key] for key in (*change.removed, *change.updated)]
            vacated = {old.address for old in olds if by_address.get(old.address) == old}
            for instance in self._usable([*change.added.values(), *change.updated.values()]):
                if instance.address in by_address and instance.address not in vacated:
                    return None
                by_address[instance.address] = instance  # in its old place, to keep its turn
                vacated.discard(instance.address)
            for address in vacated:
                del by_address[address]
        return Eligible(snapshot, by_address, has_duplicates=False, lineage=before.lineage)

    def _usable(self, instances: Iterable[Instance]) -> list[Instance]:
        usable = [instance for instance in instances if not instance.draining]
        if self.tags or self.meta or self.where or self.port:
            return [instance for instance in usable if not self.objection(instance)]
        return usable


def _heaviest(keyed: Iterable[tuple[str, Instance]]) -> dict[str, Instance]:
    """One instance for each key. Of equal weights, the lowest id wins."""
    chosen: dict[str, Instance] = {}
    for key, instance in keyed:
        rival = chosen.setdefault(key, instance)
        if rival is not instance and (instance.weight, rival.id) > (rival.weight, instance.id):
            chosen[key] = instance
    return chosen


def _with_ports(instance: Instance) -> str:
    ports = ",".join(f"{name}={port}" for name, port in sorted(instance.ports.items()))
    return f"{instance.address}/{ports}"
