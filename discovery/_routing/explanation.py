"""What a balancer makes of each instance."""

from collections.abc import Iterator

import attrs

from .._model import Instance, printable


@attrs.frozen(kw_only=True)
class Standing:
    instance: Instance
    used: bool
    reason: str
    """Why it is not used, or what is special about its use. Usually empty if it is used."""
    weight: float
    """Its weight right now: less during a slow start, and 0 if it is not used."""
    in_flight: int
    failures: int
    """Failed attempts since the balancer could first use it."""


@attrs.frozen(repr=False)
class Explanation:
    """A `Standing` for each instance in the snapshot. It prints as a table."""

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
