"""Weighted round robin."""

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Iterator

_GOLDEN = (math.sqrt(5) - 1) / 2
MAX_TABLE = 2**16  # looking a turn up is quicker than searching for it


def rotation(weights: list[int], turns: Iterator[int]) -> Iterator[int]:
    """An index for each turn number. Any run of sum(weights) turns gives each its exact share.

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
