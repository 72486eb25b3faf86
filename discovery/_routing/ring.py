"""Consistent hashing. What it computes is a stored format: docs/formats.md defines it.

A key picks one of 512 small rings, on each of which every address has one point. The address
whose point follows the key most closely wins, with the distance divided by its weight. A score
depends only on one key and one address, so a change moves only the keys that it must.
"""

import bisect
import hashlib
import heapq
import math
from array import array
from collections.abc import Callable, Iterator, Mapping

RINGS = 512

# A point has 44 bits of position, above 20 bits for the slot of the address that owns it.
_SLOT = (1 << 20) - 1
_CIRCLE = 1 << 64
_POSITION = _CIRCLE - 1 - _SLOT


_BLAKE2B = hashlib.blake2b(digest_size=8)  # a copy is made faster than a new one


def _hash(data: bytes) -> int:
    state = _BLAKE2B.copy()
    state.update(data)
    return int.from_bytes(state.digest(), "big")


_MULTIPLIERS = [_hash(b"ring %d" % ring) | 1 for ring in range(RINGS)]


def locate(key: str | bytes) -> tuple[int, int]:
    """The key's ring, and its position there."""
    hashed = _hash(key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key)
    return hashed % RINGS, hashed & _POSITION


class _WeightGroup:
    """The rings of the addresses that have one weight. Each is built when a key first needs it."""

    def __init__(self, addresses: set[str], previous: "_WeightGroup | None") -> None:
        self.rings: list[array[int] | None] = [None] * RINGS
        self.slots: dict[str, tuple[int, int]] = {}  # address -> slot, seed
        self.owners: list[str] = []  # by slot; "" is free
        gone = previous.slots.keys() - addresses if previous else set()
        new = addresses - previous.slots.keys() if previous else addresses
        if previous and 8 * (len(gone) + len(new)) <= len(addresses):
            self.slots, self.owners = previous.slots.copy(), previous.owners.copy()
            self._patch(previous, [self._free(each) for each in gone], list(map(self._assign, new)))
        else:
            self.owners = list(addresses)
            self.slots = {a: (slot, _hash(a.encode())) for slot, a in enumerate(self.owners)}

    def first(self, key: str | bytes) -> str:
        ring, position = locate(key)
        points = self.rings[ring] or self._build(ring)
        return self.owners[points[bisect.bisect_left(points, position) % len(points)] & _SLOT]

    def walk(self, ring: int, position: int, weight: int) -> Iterator[tuple[float, str]]:
        points = self.rings[ring] or self._build(ring)
        start = bisect.bisect_left(points, position)
        for index in range(start - len(points), start):
            distance = ((points[index] & _POSITION) - position) % _CIRCLE
            yield -math.log1p(-distance / _CIRCLE) / weight, self.owners[points[index] & _SLOT]

    def _build(self, ring: int) -> "array[int]":
        multiplier = _MULTIPLIERS[ring]
        points = [seed * multiplier & _POSITION | slot for slot, seed in self.slots.values()]
        built = self.rings[ring] = array("Q", sorted(points))
        return built

    def _free(self, address: str) -> tuple[int, int]:
        slot, seed = self.slots.pop(address)
        self.owners[slot] = ""
        return slot, seed

    def _assign(self, address: str) -> tuple[int, int]:
        if len(self.slots) == len(self.owners):
            self.owners.append("")
        slot = self.owners.index("")
        self.owners[slot], self.slots[address] = address, (slot, _hash(address.encode()))
        return self.slots[address]

    def _patch(
        self, previous: "_WeightGroup", gone: list[tuple[int, int]], new: list[tuple[int, int]]
    ) -> None:
        """Edit copies of the rings that exist: other threads may be reading the originals."""
        for ring, (points, multiplier) in enumerate(zip(previous.rings, _MULTIPLIERS, strict=True)):
            if points is not None and (gone or new):
                points = points[:]
                for slot, seed in gone:
                    del points[bisect.bisect_left(points, seed * multiplier & _POSITION | slot)]
                for slot, seed in new:
                    bisect.insort(points, seed * multiplier & _POSITION | slot)
            self.rings[ring] = points


class Ring:
    """Immutable. `previous` only saves work: the result does not depend on it."""

    def __init__(self, weights: Mapping[str, int], previous: "Ring | None" = None) -> None:
        groups: dict[int, set[str]] = {}
        for address, weight in weights.items():
            groups.setdefault(weight, set()).add(address)
        before = previous.groups if previous else {}
        self.groups: dict[int, _WeightGroup] = {
            weight: _WeightGroup(addresses, before.get(weight))
            for weight, addresses in groups.items()
        }
        # With one weight, the nearest point wins, and no score is needed.
        only = next(iter(self.groups.values())) if len(groups) == 1 else None
        self.first: Callable[[str | bytes], str] = only.first if only else self._best

    def _best(self, key: str | bytes) -> str:
        return next(self.walk(key))

    def walk(self, key: str | bytes) -> Iterator[str]:
        """Every address, in the order in which they would get the key."""
        place = locate(key)
        walks = [group.walk(*place, weight) for weight, group in self.groups.items()]
        return (address for _, address in heapq.merge(*walks))
