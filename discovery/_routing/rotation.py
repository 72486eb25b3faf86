"""Weighted round robin."""

import bisect
import itertools
import math
import operator
from collections.abc import Iterator

_GOLDEN = (math.sqrt(5) - 1) / 2


def rotation(weights: list[int], turns: Iterator[int]) -> Iterator[int]:
    """An index for each turn number. Any run of sum(weights) turns gives each its exact share.

    It steps through the total weight in strides of about 62% of it, which spreads a heavy
    instance's turns out and needs no table, however large the weights are. It is made of
    built-in iterators, so it is fast, and threads can share it.
    """
    if not weights or weights.count(weights[0]) == len(weights):
        return map(operator.mod, turns, itertools.repeat(len(weights)))
    unit = math.gcd(*weights)
    bounds = list(itertools.accumulate(map(operator.floordiv, weights, itertools.repeat(unit))))
    period = bounds[-1]
    stride = round(period * _GOLDEN)
    while math.gcd(stride, period) != 1:
        stride += 1
    steps = map(operator.mul, turns, itertools.repeat(stride))
    points = map(operator.mod, steps, itertools.repeat(period))
    return map(bisect.bisect_right, itertools.repeat(bounds), points)
