"""The backend interface in etcd's requests."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from etcd3 import etcdrpc

from discovery._pacing import paced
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
)

from .channel import Channel
from .keys import key_range, to_bytes, to_text
from .members import Census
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
        self, channel: Channel, layout: Layout, settings: Settings, census: Census
    ) -> None:
        self._census = census
        self._channel = channel
        self._layout = layout
        self._records = Records(channel, layout)
        self._settings = settings

    def read(self, target: Target) -> Batch:
        return self.audit(target, 0, values=True)

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        decode, entries = self._layout.decoder(target), []
        for page in self._pages(self._layout.prefix(target), revision, values=values):
            revision = revision or page.header.revision
            entries += [
                decode(to_text(kv.key), kv.value if values else None, kv.mod_revision)
                for kv in paced(page.kvs)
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
        # A put would pass the filter, and a delete would lower the count, which ignores it.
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
        return self._census.take(timeout)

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
        pages = self._pages(self._layout.root, 0, values=True)
        return self._records.decode([kv for page in pages for kv in page.kvs])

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
        self._census.close()

    def _pages(self, prefix: str, revision: int, *, values: bool) -> Iterator[Any]:
        """Read in pages, all at `revision`, or at the first page's if that is 0."""
        start, end = key_range(prefix)
        limit, size, total = FIRST_PAGE, 0, 0
        while True:
            page = self._range(
                prefix,
                key=start,
                range_end=end,
                revision=revision,
                limit=limit,
                keys_only=not values,
            )
            revision = revision or page.header.revision
            size += (page_size := page.ByteSize())
            self._settings.check_size(f"the prefix {prefix!r}", entries=page.count, size=size)
            yield page
            if not page.more or not page.kvs:
                return
            start = page.kvs[-1].key + b"\0"
            total = total or page.count
            fitting = MAX_PAGE_BYTES * len(page.kvs) // page_size
            limit = max(1, min(fitting, max(MIN_PAGE, total // PAGES)))

    def _range(self, prefix: str, **fields: object) -> Any:
        right = f"read permission on the prefix {prefix!r}"
        return self._channel.call("KV/Range", etcdrpc.RangeRequest(**fields), right)

    def _write(self, method: str, request: Any, key: str) -> None:
        self._channel.call(method, request, f"write permission on the key {key!r}")
