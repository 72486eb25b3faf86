"""The result of `Balancer.explain`: whether each instance is used, and why or why not."""

from collections.abc import Iterator, Mapping

import attrs

from .._model import Instance, printable
from .health import Health
from .lanes import Lane
from .peers import Fault
from .plan import Plan
from .rules import RAMP_STEPS, Rules


@attrs.frozen(kw_only=True)
class Standing:
    """How a balancer treats one instance right now. It is one row of an `Explanation`."""

    instance: Instance
    used: bool
    reason: str
    """Why the instance is not used, or what is special about its use. It is empty if nothing is."""
    weight: float
    """Its weight right now: less during a slow start, and 0 if it is not used."""
    in_flight: int
    failures: int
    """The number of failed attempts since the balancer could first use the instance."""


@attrs.frozen(repr=False)
class Explanation:
    """The result of `Balancer.explain`: a `Standing` for each instance. It prints as a table."""

    summary: str
    standings: tuple[Standing, ...]

    def __iter__(self) -> Iterator[Standing]:
        return iter(self.standings)

    def __repr__(self) -> str:
        rows = [["INSTANCE", "USED", "WEIGHT", "IN FLIGHT", "FAILURES", "WHY"]]
        for each in self.standings:
            instance = each.instance
            name = instance.address
            if instance.id != instance.address:
                name += f" ({instance.id})"
            numbers = (f"{n:g}" for n in (each.weight, each.in_flight, each.failures))
            rows.append(
                [printable(name), "yes" if each.used else "no", *numbers, printable(each.reason)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([printable(self.summary), *(table if self.standings else ())])


def standings(
    plan: Plan,
    rules: Rules,
    health: Health,
    in_flight: Mapping[str, int],
    arrivals: Mapping[str, float],
    now: float,
) -> list[Standing]:
    """Describe each instance. `arrivals` says when those that may be in slow start arrived."""
    lanes = {address: each.lane for each in plan.rotations for address in each.lane.members}
    suspects, found = health.suspects, []
    for instance in plan.eligible.snapshot.values():
        address = plan.eligible.key_of(instance)
        lane = lanes.get(address) if plan.eligible.by_address.get(address) == instance else None
        used = lane is not None and lane.share > 0 and address not in suspects
        tenths = rules.ramp(arrivals[address], now)[0] if address in arrivals else RAMP_STEPS
        if instance.draining:
            reason = "it is draining"
        elif plan.eligible.by_address.get(address) != instance:
            reason = rules.objection(instance) or "another instance has its address"
        elif lane is None or address in plan.ejected:
            reason = f"it is ejected for another {max(0.0, plan.ejected[address] - now):.1f} s"
            reason += ", but so are all the others" if lane else ""
        elif fault := suspects.get(address):
            trickle = "" if fault is Fault.HUNG else ", and gets only a trickle"
            reason = f"it {fault.value}{trickle}"
        elif address in health.backlog.stalled_at:
            waiting = health.backlog.waiting[address]
            reason = f"it is passed over until it answers one of {waiting} requests"
        else:
            reason = "it is starting slowly" if used and tenths < RAMP_STEPS else _of(lane, rules)
        found.append(
            Standing(
                instance=instance,
                used=used,
                reason=reason,
                weight=instance.weight * tenths / RAMP_STEPS if used else 0.0,
                in_flight=in_flight.get(address, 0),
                failures=health.failures.get(address, 0),
            )
        )
    return found


def _of(lane: Lane, rules: Rules) -> str:
    """Describe how the split or the zone affects this lane's instances, if either does."""
    labels = []
    if lane.group is not None or (rules.split and lane.is_near and not lane.share):
        labels.append(f"has the tag {lane.group!r}" if lane.group else "has no tag of the split")
    if not lane.is_near:
        labels.append(f"is not in the zone {rules.zone!r}")
    share = f", and such instances get {100 * lane.share:.3g}%" if lane.share else ""
    return f"it {' and '.join(labels)}{share}" if labels else ""
