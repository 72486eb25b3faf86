"""Taking turns by weight."""

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping

from .._model import Instance
from .lanes import Lane

Admits = Callable[[str, float], bool]
"""Gets an address and its share of all requests, and says whether it should take its turn."""

MAX_SKIPS = 8  # turns, after which the next instance in order is taken, whatever its weight
_GOLDEN = (math.sqrt(5) - 1) / 2
MAX_TABLE = 2**16  # looking a turn up is quicker than searching for it


def rotation(weights: list[int], turns: Iterator[int]) -> Iterator[int]:
    """Yield an index for each turn. Any run of sum(weights) turns gives each its exact share.

    It steps through the total weight in strides of about 62% of it, which spreads a heavy
    instance's turns out. It is made of built-in iterators, so it is fast, and threads can
    share it.
    """
    if not weights or weights.count(weights[0]) == len(weights):
        return map(operator.mod, turns, itertools.repeat(len(weights)))
    unit = math.gcd(*weights)
    shares = [weight // unit for weight in weights]
    period = sum(shares)
    stride = round(period * _GOLDEN)
    while math.gcd(stride, period) != 1:
        stride += 1
    steps = map(operator.mul, turns, itertools.repeat(stride))
    points = map(operator.mod, steps, itertools.repeat(period))
    if period <= max(MAX_TABLE, 4 * len(shares)):
        owners = itertools.chain.from_iterable(map(itertools.repeat, itertools.count(), shares))
        return map(array("I", owners).__getitem__, points)
    return map(bisect.bisect_right, itertools.repeat(list(itertools.accumulate(shares))), points)


class Rotation:
    """The turns of one lane's instances."""

    def __init__(
        self,
        lane: Lane,
        weights: list[int],
        turns: Iterator[int],
        suspects: Collection[str],
        in_flight: Mapping[str, int] | None,
    ) -> None:
        """If `in_flight` is given, the least busy instance is picked, and turns only break ties."""
        self.lane = lane
        self._instances = list(lane.members.values())  # `map` calls a list's lookup the quickest
        self._addresses: list[str] = []
        self._well_weight = 0
        self._weights = weights
        self._suspects = suspects
        self._in_flight = in_flight
        self._turns = rotation(weights, turns)
        self.pick_any: Callable[[], Instance] = (
            map(self._instances.__getitem__, self._turns).__next__
            if in_flight is None
            else lambda: self.pick(lambda address, share: True) or self._instances[0]
        )

    def pick(self, admits: Admits) -> Instance | None:
        if not self._addresses:  # most plans never need these
            pairs = zip(self.lane.members, self._weights, strict=True)
            self._well_weight = sum(weight for each, weight in pairs if each not in self._suspects)
            self._addresses = list(self.lane.members)
        start = next(self._turns)
        onwards = range(start - len(self._instances), start)
        if self._in_flight is not None:
            return self._least_busy(onwards, admits, self._in_flight)
        for index in itertools.chain([start], itertools.islice(self._turns, MAX_SKIPS), onwards):
            if admits(self._addresses[index], self._share(index)):
                return self._instances[index]
        return None

    def starting_at(self, first: Instance | None) -> Iterator[Instance]:
        """Yield each instance once, starting at `first`, or else at the one whose turn it is."""
        instances = self._instances
        start = next(self._turns) if first is None else instances.index(first)
        return itertools.chain(instances[start:], instances[:start])

    def _share(self, index: int) -> float:
        weight, others = self._weights[index], self._well_weight
        is_suspect = self._addresses[index] in self._suspects
        return self.lane.share * weight / (others + weight * is_suspect)

    def _least_busy(
        self, indexes: range, admits: Admits, in_flight: Mapping[str, int]
    ) -> Instance | None:
        best, least = None, math.inf
        for index in indexes:
            address = self._addresses[index]
            load = in_flight.get(address, 0) / self._weights[index]
            if load < least and admits(address, self._share(index)):
                best, least = self._instances[index], load
                if not load:
                    break
        return best
