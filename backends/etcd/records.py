"""Registered records as etcd keys on a lease."""

from collections.abc import Collection
from typing import Any

from etcd3 import etcdrpc

from discovery.backend import Key, Layout, Listing, Record, Refused, decode_record, encode_record

from .channel import Channel
from .keys import to_bytes, to_text

OPERATIONS_PER_TXN = 100  # etcd's default limit is 128


class Records:
    """Uses transactions, and plain reads and deletes where etcd refuses those.

    It refuses one that is over --max-txn-ops and, in older releases, any while it is out of space.
    """

    def __init__(self, channel: Channel, layout: Layout) -> None:
        self._channel = channel
        self._layout = layout

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        reads = [etcdrpc.RangeRequest(key=self._path(key)) for key in keys]
        right, rows = self._right(keys), []
        for start in range(0, len(reads), OPERATIONS_PER_TXN):
            some = reads[start : start + OPERATIONS_PER_TXN]
            request = etcdrpc.TxnRequest(success=[{"request_range": read} for read in some])
            try:
                replies = self._channel.call("KV/Txn", request, right).responses
                rows += [row for reply in replies for row in reply.response_range.kvs]
            except Refused:
                rows += [
                    r for read in some for r in self._channel.call("KV/Range", read, right).kvs
                ]
        return self.decode(rows)

    def decode(self, rows: list[Any]) -> dict[Key, Listing]:
        listings = {}
        for kv in rows:
            key, session = self._layout.key(to_text(kv.key)), f"{kv.lease:x}" if kv.lease else None
            record = decode_record(*key, kv.value)
            listings[key] = Listing(record, session is not None, session, kv.mod_revision)
        return listings

    def attached(self, lease: int) -> list[Key]:
        request = etcdrpc.LeaseTimeToLiveRequest(ID=lease, keys=True)
        paths = map(to_text, self._channel.call("Lease/LeaseTimeToLive", request).keys)
        return [self._layout.key(path) for path in paths if path.startswith(self._layout.root)]

    def publish(self, record: Record, lease: int, version: int) -> bool:
        put = {"key": self._path(record.key), "value": encode_record(record), "lease": lease}
        return self._if_unchanged(record.key, version, {"request_put": put})

    def withdraw(self, key: Key, version: int) -> None:
        delete = etcdrpc.DeleteRangeRequest(key=self._path(key))
        try:
            self._if_unchanged(key, version, {"request_delete_range": delete})
        except Refused:  # etcd is out of space, so nobody can have replaced the record
            self._channel.call("KV/DeleteRange", delete, self._right([key]))

    def _if_unchanged(self, key: Key, version: int, operation: dict[str, Any]) -> bool:
        same = {"key": self._path(key), "target": "MOD", "result": "EQUAL", "mod_revision": version}
        request = etcdrpc.TxnRequest(compare=[same], success=[operation])
        return bool(self._channel.call("KV/Txn", request, self._right([key])).succeeded)

    def _path(self, key: Key) -> bytes:
        return to_bytes(self._layout.path(key))

    def _right(self, keys: Collection[Key]) -> str:
        prefixes = sorted({repr(self._layout.path((name, ""))) for name, _ in keys})
        return f"readwrite permission on the prefix {', '.join(prefixes)}"
