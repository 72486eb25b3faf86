"""Which instance gets the next request, and which ones to try if that fails."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import attrs

from .._model import Instance, Snapshot
from .eligible import Eligible
from .outage import Outage
from .rotation import Admits, Rotation
from .rules import WHOLE

OWN_GROUP, OTHER_GROUP, AVOIDED, UNUSED_GROUP, EJECTED = range(5)


@attrs.frozen
class Plan:
    """How to share out requests, until the snapshot changes or `expires_at` comes."""

    snapshot: Snapshot[Instance]
    eligible: Eligible
    outage: Outage | None
    """Set if the snapshot has nothing to select, so that `eligible` has remembered instances."""
    rotations: list[Rotation]
    """One for each lane: the instances of one group of a split, in the caller's zone or outside."""
    next_rotation: Callable[[], Rotation]
    pick: Callable[[], Instance]
    """Returns the instance whose turn it is, even if that is a suspect or has stalled."""
    home: Mapping[str, Instance]
    """The instances that can be any key's first choice. Empty with a split, where keys differ."""
    ejected: Mapping[str, float]
    """When each ejected address returns. They are in no lane, unless all are ejected."""
    expires_at: float
    in_use: int
    """How many instances are in lanes that have a share."""

    @property
    def is_spent(self) -> bool:
        """Whether all of its instances have gone, are draining or are ejected."""
        is_kept = self.outage is not None and self.outage.is_kept
        return is_kept or len(self.ejected) == len(self.eligible.by_address)

    def group_shares(self) -> dict[str | None, int]:
        """Return the share of each group that has an instance to use."""
        shares: dict[str | None, int] = {}
        for lane in (each.lane for each in self.rotations):
            shares[lane.group] = shares.get(lane.group, 0) + round(lane.share * WHOLE)
        return shares

    def pick_admitted(self, admits: Admits) -> Instance:
        own = self.next_rotation()
        if instance := own.pick(admits):
            return instance
        # A turn never passes to a smaller group, or a canary that is quicker would get them all.
        shares, group = self.group_shares(), own.lane.group
        ranked = (each for _, each in self._ranked(group))
        others = (each for each in ranked if shares[each.lane.group] >= shares[group])
        picks = (each.pick(admits) for each in others if each is not own)
        return next(filter(None, picks), None) or own.pick_any()

    def after(self, first: Instance, is_avoided: Callable[[str], bool]) -> Iterator[Instance]:
        """Yield every instance but `first` once, the best first."""
        address = self.eligible.key_of(first)
        own = next(each for each in self.rotations if address in each.lane.members)
        ranked = sorted(self._ranked(own.lane.group), key=lambda pair: pair[1] is not own)
        order = (
            (max(rank, AVOIDED) if is_avoided(self.eligible.key_of(instance)) else rank, instance)
            for rank, rotation in ranked
            for instance in rotation.starting_at(first if rotation is own else None)
        )
        ejected = (self.eligible.by_address[each] for each in self._left_out())
        yield from _across_hosts(first, order)
        yield from _across_hosts(first, ((EJECTED, each) for each in ejected))

    def for_key(self, group: str | None, walk: Callable[[], Iterator[str]]) -> Iterator[Instance]:
        """Yield every instance once. `walk` gives the addresses in the order the key prefers."""
        order = (
            (rank, rotation.lane.members[address])
            for rank, rotation in self._ranked(group)
            for address in walk()
            if address in rotation.lane.members
        )
        yield (first := next(order)[1])
        yield from _across_hosts(first, order)
        if left_out := self._left_out():
            yield from (self.eligible.by_address[each] for each in walk() if each in left_out)

    def _left_out(self) -> Mapping[str, float]:
        return {} if len(self.ejected) == len(self.eligible.by_address) else self.ejected

    def _ranked(self, group: str | None) -> list[tuple[int, Rotation]]:
        shares = self.group_shares()

        def rank(other: str | None) -> int:
            return OWN_GROUP if other == group else OTHER_GROUP if shares[other] else UNUSED_GROUP

        ranked = [(rank(each.lane.group), each) for each in self.rotations]
        return sorted(ranked, key=lambda pair: pair[0])


def _across_hosts(first: Instance, order: Iterable[tuple[int, Instance]]) -> Iterator[Instance]:
    """Yield the instances other than `first` by rank, spread over their hosts.

    Within a rank, each host's first instance comes first, then each host's second, and so on.
    """
    offered = {first.host: 1}
    later: list[tuple[int, int, int, Instance]] = []
    for rank, instance in order:
        if instance is not first:
            before = offered.get(instance.host, 0)
            offered[instance.host] = before + 1
            if rank == OWN_GROUP and not before:
                yield instance
            else:
                later.append((rank, before, len(later), instance))
    yield from (each[-1] for each in sorted(later))
