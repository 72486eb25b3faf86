"""Which instances a balancer may use."""

from collections.abc import Iterable

import attrs

from .._model import Instance, Snapshot, difference
from .rules import Rules


@attrs.frozen
class Eligible:
    """The instances of a snapshot that may be used."""

    snapshot: Snapshot[Instance]
    by_address: dict[str, Instance]
    """The usable instances by address.

    If several share an address and differ in their named ports, the others' keys include the ports.
    """
    has_duplicates: bool
    """Whether an address is listed twice. If the ports match too, only the heavier one is used."""
    lineage: object = attrs.field(factory=object, eq=False)
    """A marker that is shared by results that were patched from one another."""

    def key_of(self, instance: Instance) -> str:
        """Return the instance's key in `by_address`, under which its requests are counted too."""
        if self.has_duplicates and (key := with_ports(instance)) in self.by_address:
            return key
        return instance.address

    def weights_since(self, before: "Eligible | None") -> dict[str, int]:
        """Return the weights that may have changed since `before`, with 0 for a removed address."""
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


def find_eligible(
    rules: Rules, snapshot: Snapshot[Instance], before: Eligible | None = None
) -> Eligible:
    """Find the usable instances. Given an earlier result, `before`, look only at what changed."""
    if before and not before.has_duplicates and (patched := _patch(rules, before, snapshot)):
        return patched
    usable = _usable(rules, snapshot.values())
    by_address = _heaviest((each.address, each) for each in usable)
    if has_duplicates := len(by_address) < len(usable):
        others = [each for each in usable if each.ports != by_address[each.address].ports]
        by_address |= _heaviest((with_ports(each), each) for each in others)
    return Eligible(snapshot, by_address, has_duplicates)


def _patch(rules: Rules, before: Eligible, snapshot: Snapshot[Instance]) -> Eligible | None:
    """Apply the difference to `before`. Return None if an address would be listed twice."""
    by_address = before.by_address.copy()
    if change := difference(before.snapshot, snapshot):
        olds = [before.snapshot[key] for key in (*change.removed, *change.updated)]
        vacated = {old.address for old in olds if by_address.get(old.address) == old}
        for instance in _usable(rules, [*change.added.values(), *change.updated.values()]):
            if instance.address in by_address and instance.address not in vacated:
                return None
            by_address[instance.address] = instance  # in its old place, to keep its turn
            vacated.discard(instance.address)
        for address in vacated:
            del by_address[address]
    return Eligible(snapshot, by_address, has_duplicates=False, lineage=before.lineage)


def _usable(rules: Rules, instances: Iterable[Instance]) -> list[Instance]:
    if rules.has_filters:
        return list(filter(rules.allows, instances))
    return [instance for instance in instances if not instance.draining]


def _heaviest(keyed: Iterable[tuple[str, Instance]]) -> dict[str, Instance]:
    """Keep the heaviest instance for each key. Of equal weights, the lowest id wins."""
    chosen: dict[str, Instance] = {}
    for key, instance in keyed:
        rival = chosen.setdefault(key, instance)
        if rival is not instance and (instance.weight, rival.id) > (rival.weight, instance.id):
            chosen[key] = instance
    return chosen


def with_ports(instance: Instance) -> str:
    ports = ",".join(f"{name}={port}" for name, port in sorted(instance.ports.items()))
    return f"{instance.address}/{ports}"
