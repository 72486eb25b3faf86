"""The backend interface in etcd's requests."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from etcd3 import etcdrpc

from discovery.backend import (
    Batch,
    Connection,
    Key,
    Layout,
    Listing,
    Position,
    Record,
    Roster,
    SessionExpired,
    Settings,
    Stream,
    Target,
    paced,
)

from .channel import Channel
from .keys import key_range, to_bytes, to_text
from .members import MemberPoller
from .records import Records
from .stream import EtcdStream
from .versions import caveats

# Parsing a page holds the GIL, and its buffers stay resident, so pages should be small. But for
# each page the server counts all the keys that are left, so there should be few.
FIRST_PAGE = 100
MIN_PAGE = 2_000
PAGES = 10
MAX_PAGE_BYTES = 4 * 2**20


class EtcdConnection(Connection):
    has_one_revision = True

    def __init__(
        self, channel: Channel, layout: Layout, settings: Settings, members: MemberPoller
    ) -> None:
        self._members = members
        self._channel = channel
        self._layout = layout
        self._records = Records(channel, layout)
        self._settings = settings

    def read(self, target: Target) -> Batch:
        return self.audit(target, 0, values=True)

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        decode = self._layout.decoder(target)
        revision, rows = self._scan(self._layout.prefix(target), revision, values=values)
        entries = [
            decode(to_text(kv.key), kv.value if values else None, kv.mod_revision)
            for kv in paced(rows)
        ]
        return Batch(revision, entries, complete=True)

    def follow(self, target: Target, revision: int) -> Stream:
        prefix, decode = self._layout.prefix(target), self._layout.decoder(target)
        return EtcdStream(self._channel, prefix, decode, revision)

    def probe(self, target: Target) -> int:
        # Every linearizable reply has the store's revision, so ask about one key only.
        prefix = self._layout.prefix(target)
        reply = self._range(prefix, key=key_range(prefix)[0], count_only=True)
        return int(reply.header.revision)

    def confirm(self, target: Target, position: Position) -> int | None:
        # A put shows as a key that passes the filter. A delete shows in the count, which
        # ignores the filter.
        prefix = self._layout.prefix(target)
        start, end = key_range(prefix)
        reply = self._range(
            prefix,
            key=start,
            range_end=end,
            min_mod_revision=position.revision + 1,
            limit=1,
            keys_only=True,
        )
        revision = int(reply.header.revision)
        same = not reply.kvs and reply.count == position.size and revision >= position.revision
        return revision if same else None

    def members(self, timeout: float) -> Roster:
        return self._members.poll(timeout)

    def version(self) -> tuple[str, str | None]:
        request, right = etcdrpc.StatusRequest(), "the right to read the status (root)"
        number = str(self._channel.call("Maintenance/Status", request, right).version)
        return number, caveats(number)

    def put(self, key: str, value: bytes) -> None:
        self._write("KV/Put", etcdrpc.PutRequest(key=to_bytes(key), value=value), key)

    def delete(self, key: str) -> None:
        self._write("KV/DeleteRange", etcdrpc.DeleteRangeRequest(key=to_bytes(key)), key)

    def open_session(self) -> str:
        request = etcdrpc.LeaseGrantRequest(TTL=math.ceil(self._settings.ttl))
        return f"{self._channel.call('Lease/LeaseGrant', request).ID:x}"

    def renew_session(self, session: str) -> None:
        request = etcdrpc.LeaseKeepAliveRequest(ID=int(session, 16))
        if self._channel.call("Lease/LeaseKeepAlive", request).TTL <= 0:
            raise SessionExpired(f"etcd at {self._channel.endpoint} has no lease {session}")

    def close_session(self, session: str) -> None:
        self._channel.call("Lease/LeaseRevoke", etcdrpc.LeaseRevokeRequest(ID=int(session, 16)))

    def ping(self) -> None:
        self._channel.ping()

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return self._records.listings(keys)

    def all_listings(self) -> dict[Key, Listing]:
        _, rows = self._scan(self._layout.root, 0, values=True)
        return self._records.decode(list(rows))

    def attached(self, session: str) -> Collection[Key]:
        return self._records.attached(int(session, 16))

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        assert session is not None
        return self._records.publish(
            record, int(session, 16), replacing.version if replacing else 0
        )

    def withdraw(self, key: Key, listing: Listing) -> None:
        self._records.withdraw(key, listing.version)

    def close(self) -> None:
        self._channel.close()
        self._members.close()

    def _scan(self, prefix: str, revision: int, *, values: bool) -> tuple[int, Iterator[Any]]:
        """The rows under a prefix, and their revision: the given one, or for 0 the latest."""
        start, end = key_range(prefix)
        read = functools.partial(self._range, prefix, range_end=end, keys_only=not values)
        first = read(key=start, revision=revision, limit=FIRST_PAGE)
        revision = revision or first.header.revision
        pages = self._pages(prefix, first, functools.partial(read, revision=revision))
        return revision, itertools.chain.from_iterable(page.kvs for page in pages)

    def _pages(self, prefix: str, page: Any, read: Callable[..., Any]) -> Iterator[Any]:
        """The first page, and then each further one."""
        size, total = 0, page.count
        while True:
            size += (page_size := page.ByteSize())
            self._settings.check_size(f"the prefix {prefix!r}", entries=total, size=size)
            yield page
            if not page.more or not page.kvs:
                return
            fitting = MAX_PAGE_BYTES * len(page.kvs) // page_size
            limit = max(1, min(fitting, max(MIN_PAGE, total // PAGES)))
            page = read(key=page.kvs[-1].key + b"\0", limit=limit)

    def _range(self, prefix: str, **fields: object) -> Any:
        right = f"read permission on the prefix {prefix!r}"
        return self._channel.call("KV/Range", etcdrpc.RangeRequest(**fields), right)

    def _write(self, method: str, request: Any, key: str) -> None:
        self._channel.call(method, request, f"write permission on the key {key!r}")
