"""Reading a prefix in pages that suit the link.

gRPC shows nothing of a reply until all of it is there. So progress is counted in pages: each has
the deadline of one request, and is sized to need a small part of it.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from discovery.backend import Settings, Unavailable

from .channel import Channel
from .errors import is_timeout
from .keys import key_range
from .messages import etcdrpc

# Parsing a page holds the GIL, and its buffers stay resident, so pages should be small. But for
# each page the server counts all the keys that are left, so there should be few.
FIRST_PAGE = 100
FULL_PAGE = 2_000
PAGES = 10
MAX_PAGE_BYTES = 4 * 2**20
MAX_VALUE = 3 * 2**19  # etcd's default for --max-request-bytes
MAX_GROWTH = 20
SHRINK = 8
MAX_PATIENCE = 60.0

Setbacks = dict[tuple[str, bool], int]
"""By prefix and whether values are read: how often pages had to shrink. It outlives a failover."""


def size_of(key: bytes, value: bytes) -> int:
    """What a row adds to a page at most, with its revisions and its lease."""
    return len(key) + len(value) + 48


def read_right(prefix: str) -> str:
    return f"read permission on the prefix {prefix!r}"


class Pager:
    def __init__(self, channel: Channel, settings: Settings, setbacks: Setbacks) -> None:
        self._channel = channel
        self._settings = settings
        self._setbacks = setbacks

    def scan(self, prefix: str, revision: int, *, values: bool) -> tuple[int, Iterator[Any]]:
        """The rows under a prefix, and their revision: the given one, or for 0 the latest."""
        pages = self._pages(prefix, revision, values)
        first = next(pages)
        rest = itertools.chain.from_iterable(page.kvs for page in pages)
        return revision or first.header.revision, itertools.chain(first.kvs, rest)

    def skim(self, prefix: str, following: Callable[[bytes], bytes]) -> Iterator[bytes]:
        """Keys under a prefix. After each page it goes on from `following(its_last_key)`."""
        return (kv.key for page in self._pages(prefix, 0, False, following) for kv in page.kvs)

    def _pages(
        self,
        prefix: str,
        revision: int,
        values: bool,
        following: Callable[[bytes], bytes] = lambda key: key + b"\0",
    ) -> Iterator[Any]:
        """Each timeout makes later attempts start smaller, and each easy one takes that back.

        Once a page of one key has timed out too, such a page gets ever more time.
        """
        start, end = key_range(prefix)
        setbacks, timeout = self._setbacks.get((prefix, values), 0), self._settings.timeout
        if setbacks:  # a page may get extra time, so look for a frozen server first
            self._channel.ping()
        limit = max(1, FIRST_PAGE // SHRINK**setbacks)
        if values:
            limit = min(limit, self._settings.max_bytes // MAX_VALUE + 1)
        patience = max(timeout, min(timeout * 2 ** min(setbacks - 3, 10), MAX_PATIENCE))
        size, total, quickest, slowest = 0, 0, timeout, 0.0
        while True:
            request = etcdrpc.RangeRequest(
                key=start, range_end=end, revision=revision, limit=limit, keys_only=not values
            )
            deadline = patience if limit == 1 else timeout
            asked = time.monotonic()
            try:
                page = self._channel.call("KV/Range", request, read_right(prefix), timeout=deadline)
            except Unavailable as error:
                if is_timeout(error):
                    self._setbacks[prefix, values] = setbacks + 1
                raise
            seconds = time.monotonic() - asked
            quickest, slowest = min(quickest, seconds), max(slowest, seconds)
            revision, total = revision or page.header.revision, total or page.count
            page_size = page.ByteSize()
            size += page_size
            self._settings.check_size(f"the prefix {prefix!r}", entries=total, size=size)
            done = not page.more or not page.kvs
            if done and setbacks and slowest < timeout / 2:
                self._setbacks[prefix, values] = min(setbacks - 1, 2)
            yield page
            if done:
                return
            # The quickest page stands for the round trip, which a smaller page would not shorten.
            spare = quickest + max(0.0, timeout - quickest) / 5
            count = len(page.kvs)
            in_time = int(count * min(spare / max(seconds, 1e-6), 2 if setbacks else MAX_GROWTH))
            fitting = min(MAX_PAGE_BYTES, self._settings.max_bytes - size) * count // page_size
            limit = max(1, min(in_time, fitting, max(FULL_PAGE, total // PAGES)))
            start = following(page.kvs[-1].key)
