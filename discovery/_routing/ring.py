"""Consistent hashing. What it computes is a stored format: docs/formats.md defines it.

A key picks one of 512 small rings, on each of which every address has one point. The address
whose point follows the key most closely wins, with the distance divided by its weight. A score
depends only on one key and one address, so a change moves only the keys that it must.
"""

import hashlib
import heapq
import math
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

RINGS = 512
MAX_EDITS = 2000

# A point has 44 bits of position, above 20 bits for the slot of the address that owns it.
_SLOT = (1 << 20) - 1
_CIRCLE = 1 << 64
_POSITION = _CIRCLE - 1 - _SLOT

_Edit = tuple[bool, int, int]  # whether a point comes or goes, its slot, and its seed

_BLAKE2B = hashlib.blake2b(digest_size=8)  # a copy is made faster than a new one
_from_bytes = int.from_bytes  # looking it up takes as long as calling it


def _hash(data: bytes) -> int:
    state = _BLAKE2B.copy()
    state.update(data)
    return _from_bytes(state.digest(), "big")


_MULTIPLIERS = [_hash(b"ring %d" % ring) | 1 for ring in range(RINGS)]


def locate(key: str | bytes) -> tuple[int, int]:
    """The key's ring, and its position there."""
    hashed = _hash(key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key)
    return hashed % RINGS, hashed & _POSITION


def group_for(
    key: str | bytes, shares: Mapping[str | None, int], draw: str = "split"
) -> str | None:
    """Return the group of a split that gets the key.

    Each tag hashes the key separately, so no key leaves a group when that group's share rises.
    """
    data = key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key
    left = sum(shares.values())
    for tag, share in shares.items():
        if tag is not None:
            if _hash(f"{draw} {tag} ".encode(errors="surrogatepass") + data) * left < share << 64:
                return tag
            left -= share
    return None


class _WeightGroup:
    """The rings of the addresses that have one weight.

    Each ring is built, or brought up to date, only when a key needs it. `edited` changes nothing in
    the group that it copies, because other threads may be reading that group.
    """

    def __init__(self, addresses: Iterable[str]) -> None:
        self.rings: list[array[int] | None] = [None] * RINGS
        self.owners = list(addresses)  # by slot
        self.slots = {a: (slot, _hash(a.encode())) for slot, a in enumerate(self.owners)}
        """Each address's slot, and the seed of its points."""
        self.free: list[int] = []
        self.outdated: list[tuple[array[int], tuple[_Edit, ...]] | None] = [None] * RINGS

    def edited(self, gone: Collection[str], new: Collection[str]) -> "_WeightGroup":
        group, edits = _WeightGroup(()), []
        group.slots, group.owners, group.free = self.slots.copy(), self.owners[:], self.free[:]
        for address in gone:
            slot, seed = group.slots.pop(address)
            group.free.append(slot)
            edits.append((False, slot, seed))
        for address in new:
            if not group.free:
                group.free.append(len(group.owners))
                group.owners.append("")
            slot, seed = group.slots[address] = group.free.pop(), _hash(address.encode())
            group.owners[slot] = address
            edits.append((True, slot, seed))
        most, joined = min(len(group.slots) // 8, MAX_EDITS), {}  # beyond that, building is quicker
        for ring in range(RINGS):
            outdated, points = self.outdated[ring], self.rings[ring]
            points, earlier = (points, ()) if points else outdated or (None, ())
            if points and len(earlier) + len(edits) <= most:
                if id(earlier) not in joined:  # most rings have missed the same edits
                    joined[id(earlier)] = earlier, (*earlier, *edits)
                group.outdated[ring] = points, joined[id(earlier)][1]
        return group

    def first(self, key: str | bytes) -> str:
        state = _BLAKE2B.copy()  # as in `locate`, to spare two calls
        state.update(key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key)
        hashed = _from_bytes(state.digest(), "big")
        points = self.rings[hashed % RINGS] or self._build(hashed % RINGS)
        nearest = bisect_left(points, hashed & _POSITION) - len(points)
        return self.owners[points[nearest] & _SLOT]  # past the end, that is index 0

    def walk(self, ring: int, position: int, weight: int) -> Iterator[tuple[float, str]]:
        points = self.rings[ring] or self._build(ring)
        start = bisect_left(points, position)
        for index in range(start - len(points), start):
            distance = ((points[index] & _POSITION) - position) % _CIRCLE
            yield -math.log1p(-distance / _CIRCLE) / weight, self.owners[points[index] & _SLOT]

    def _build(self, ring: int) -> "array[int]":
        multiplier = _MULTIPLIERS[ring]
        if outdated := self.outdated[ring]:
            points = outdated[0][:]
            for is_new, slot, seed in outdated[1]:
                point = seed * multiplier & _POSITION | slot
                if is_new:
                    insort(points, point)
                else:
                    del points[bisect_left(points, point)]
        else:
            every = [seed * multiplier & _POSITION | slot for slot, seed in self.slots.values()]
            points = array("Q", sorted(every))
        self.rings[ring], self.outdated[ring] = points, None
        return points


class Ring:
    """Maps keys to addresses, by their weights alone and not their history. It is immutable."""

    def __init__(self, weights: Mapping[str, int], previous: "Ring | None" = None) -> None:
        """With `previous`, `weights` has only what has changed, and 0 for an address that left."""
        self.groups: dict[int, _WeightGroup] = dict(previous.groups) if previous else {}
        by_weight: dict[int, list[str]] = {}
        for address, weight in weights.items():
            by_weight.setdefault(weight, []).append(address)
        for weight in (self.groups.keys() | by_weight.keys()) - {0}:
            group, wanted = self.groups.get(weight), by_weight.get(weight, [])
            if group is None:
                self.groups[weight] = _WeightGroup(wanted)
                continue
            gone = [a for a in group.slots.keys() & weights.keys() if weights[a] != weight]
            new = [address for address in wanted if address not in group.slots]
            if len(gone) == len(group.slots) and not new:
                del self.groups[weight]
            elif gone or new:
                self.groups[weight] = group.edited(gone, new)
        # With one weight, the nearest point wins, and no score is needed.
        only = next(iter(self.groups.values())) if len(self.groups) == 1 else None
        self.first: Callable[[str | bytes], str] = only.first if only else self._best

    def _best(self, key: str | bytes) -> str:
        return next(self.walk(key))

    def walk(self, key: str | bytes) -> Iterator[str]:
        """Every address, in the order in which they would get the key."""
        place = locate(key)
        walks = [group.walk(*place, weight) for weight, group in self.groups.items()]
        return (address for _, address in heapq.merge(*walks))
