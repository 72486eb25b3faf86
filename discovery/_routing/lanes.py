"""Dividing the traffic among the groups of a split, and between the caller's zone and the rest."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeVar

from .._model import Instance
from .rules import WHOLE, Rules

K = TypeVar("K")

HEADROOM = 1.5  # a zone keeps its traffic until its instances have this many times their fair load


class Lane(NamedTuple):
    """The instances of one group, in the caller's zone or outside of it. They take turns."""

    group: str | None
    is_near: bool
    members: dict[str, Instance]
    share: float
    """The part of all requests that it gets."""


def divide(rules: Rules, working: dict[str, Instance], suspects: Container[str]) -> list[Lane]:
    """Divide the instances into non-empty lanes, in the order that they stand in for each other."""
    if not working:
        return []
    groups: dict[str | None, dict[str, Instance]]
    groups = _partition(working, rules.group_of) if rules.split else {None: working}
    lanes = []
    for group, share in _shares_among(rules, groups).items():
        members = groups[group]
        places = {True: members} if rules.zone is None else _partition(members, rules.is_near)
        kept = _part_kept(places, suspects) if len(places) == 2 else float(True in places)
        for is_near, part in [(True, kept), (False, 1 - kept)]:
            if is_near in places:
                lanes.append(Lane(group, is_near, places[is_near], share * part))
    return lanes


def _shares_among(rules: Rules, present: Container[str | None]) -> dict[str | None, float]:
    """Return the share of each group of the split that has instances.

    An empty group's share goes to the untagged instances, so that no canary gets more than its own.
    If those are missing too, or have no share, it goes to the other groups in proportion.
    """
    shares = {group: share for group, share in rules.group_shares().items() if group in present}
    if shares.get(None) or (None in shares and not any(shares.values())):
        shares[None] += WHOLE - sum(shares.values())
    elif not any(shares.values()):
        shares = dict.fromkeys(shares, 1)
    return {group: share / sum(shares.values()) for group, share in shares.items()}


def _part_kept(places: Mapping[bool, dict[str, Instance]], suspects: Container[str]) -> float:
    """Return the part of its traffic that the caller's zone keeps, assuming equally busy zones."""
    near, far = (
        sum(each.weight for address, each in places[is_near].items() if address not in suspects)
        for is_near in (True, False)
    )
    zones = 1 + len({each.meta.get("zone") for each in places[False].values()})
    if not far:
        return 1.0
    least = 1 / sum(map(len, places.values()))  # or its suspects could never earn their way back
    return min(1.0, max(least, HEADROOM * zones * near / (near + far)))


def _partition(
    instances: dict[str, Instance], label: Callable[[Instance], K]
) -> dict[K, dict[str, Instance]]:
    parts: dict[K, dict[str, Instance]] = {}
    for address, instance in instances.items():
        parts.setdefault(label(instance), {})[address] = instance
    return parts
