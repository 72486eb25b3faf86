"""Splitting long work into parts, so that request threads can run in between."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar, cast

T = TypeVar("T")

STRIDE = 250  # items between pauses: about a millisecond of decoding
MAX_PAUSED = 0.25  # total seconds of pauses in one loop, so busy threads cannot starve a resync


def batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def paced(items: Iterable[T]) -> Iterable[T]:
    """Iterate over `items`, releasing the GIL now and then. Use it for a long decoding loop.

    Without it a request thread waits 5 ms each time that it needs the GIL, and under gevent it
    waits for the whole loop.
    """
    if hasattr(items, "__len__") and len(cast(Sized, items)) <= STRIDE:
        return items
    return itertools.chain.from_iterable(_strides(iter(items)))


def _strides(items: Iterator[T]) -> Iterator[Iterable[T]]:
    paused = 0.0
    yield itertools.islice(items, STRIDE)
    for first in items:
        if paused < MAX_PAUSED:
            before = time.monotonic()
            time.sleep(0)
            paused += time.monotonic() - before
        yield (first,)
        yield itertools.islice(items, STRIDE - 1)
