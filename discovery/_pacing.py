"""Letting request threads run during a long loop."""

import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

STRIDE = 250  # about a millisecond of decoding
MOST_GIVEN = 0.25  # seconds in one loop, so that busy threads cannot starve a resync


def paced(items: Collection[T]) -> Iterable[T]:
    """The same items, with the GIL given up now and then.

    Otherwise a request waits 5 ms each time that it needs the GIL, and under gevent, for the
    whole loop.
    """
    return items if len(items) <= STRIDE else itertools.chain.from_iterable(_strides(items))


def _strides(items: Collection[T]) -> Iterator[Iterator[T]]:
    rest, given = iter(items), 0.0
    for start in range(0, len(items), STRIDE):
        if start and given < MOST_GIVEN:
            before = time.monotonic()
            time.sleep(0)
            given += time.monotonic() - before
        yield itertools.islice(rest, STRIDE)
