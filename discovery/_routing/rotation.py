"""Weighted round robin."""

import bisect
import itertools
import math
from collections.abc import Sequence

_GOLDEN = (math.sqrt(5) - 1) / 2


class Rotation:
    """Maps turn numbers to indices. Any run of sum(weights) turns gives each its exact share.

    It steps through the total weight in strides of about 62% of it, which spreads a heavy
    instance's turns out and needs no table, however large the weights are.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        unit = math.gcd(*weights) or 1
        self._bounds = list(itertools.accumulate(weight // unit for weight in weights))
        self.period = self._bounds[-1] if weights else 0
        self.is_even = self.period == len(weights)
        self._stride = 1 if self.is_even else round(self.period * _GOLDEN)
        while math.gcd(self._stride, self.period) != 1:
            self._stride += 1

    def index(self, turn: int) -> int:
        return bisect.bisect_right(self._bounds, turn * self._stride % self.period)
