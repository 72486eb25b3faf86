"""Reading a prefix in pages whose size is adapted to the speed of the network.

Other replies on the connection wait behind a page, so each page is sized to take only a small part
of a request's timeout.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from discovery.backend import Settings

from .channel import Channel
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


def size_of(key: bytes, value: bytes) -> int:
    """The most bytes that a row adds to a page, including its revisions and its lease."""
    return len(key) + len(value) + 48


def read_right(prefix: str) -> str:
    return f"read permission on the prefix {prefix!r}"


class Pager:
    def __init__(self, channel: Channel, settings: Settings) -> None:
        self._channel = channel
        self._settings = settings

    def scan(self, prefix: str, revision: int, *, values: bool) -> tuple[int, Iterator[Any]]:
        """Return the revision and the rows under a prefix. A `revision` of 0 means the latest."""
        pages = self._pages(prefix, revision, values)
        first = next(pages)
        rest = itertools.chain.from_iterable(page.kvs for page in pages)
        return revision or first.header.revision, itertools.chain(first.kvs, rest)

    def skim(self, prefix: str, following: Callable[[bytes], bytes]) -> Iterator[bytes]:
        """Yield keys under a prefix, skipping to `following(last_key)` after each page."""
        return (kv.key for page in self._pages(prefix, 0, False, following) for kv in page.kvs)

    def _pages(
        self,
        prefix: str,
        revision: int,
        values: bool,
        following: Callable[[bytes], bytes] = lambda key: key + b"\0",
    ) -> Iterator[Any]:
        start, end = key_range(prefix)
        timeout = self._settings.timeout
        limit = min(FIRST_PAGE, self._settings.max_bytes // MAX_VALUE + 1) if values else FIRST_PAGE
        size, total, quickest = 0, 0, timeout
        while True:
            request = etcdrpc.RangeRequest(
                key=start, range_end=end, revision=revision, limit=limit, keys_only=not values
            )
            asked = time.monotonic()
            page = self._channel.call("KV/Range", request, read_right(prefix))
            seconds = time.monotonic() - asked
            quickest = min(quickest, seconds)
            revision, total = revision or page.header.revision, total or page.count
            page_size = page.ByteSize()
            size += page_size
            self._settings.check_size(f"the prefix {prefix!r}", entries=total, size=size)
            yield page
            if not page.more or not page.kvs:
                return
            # The quickest page estimates the round trip, which a smaller page would not shorten.
            spare = quickest + max(0.0, timeout - quickest) / 5
            count = len(page.kvs)
            in_time = int(count * min(spare / max(seconds, 1e-6), MAX_GROWTH))
            fitting = min(MAX_PAGE_BYTES, self._settings.max_bytes - size) * count // page_size
            limit = max(1, min(in_time, fitting, max(FULL_PAGE, total // PAGES)))
            start = following(page.kvs[-1].key)
