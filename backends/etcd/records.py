"""Registered records as etcd keys on a lease."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from discovery.backend import Key, Layout, Listing, Record, Refused, decode_record, encode_record

from .channel import Channel
from .keys import to_bytes, to_text
from .messages import etcdrpc

OPERATIONS_PER_TXN = 100  # etcd's default limit is 128
TXNS_AT_ONCE = 20

Operation = tuple[int, dict[str, Any]]  # the version that the key must have, and what to do then


class Records:
    """Reads and writes records in transactions, falling back to plain reads and deletes.

    etcd refuses a transaction that is over --max-txn-ops. Older releases also refuse every
    transaction while they are out of space.
    """

    def __init__(self, channel: Channel, layout: Layout) -> None:
        self._channel = channel
        self._layout = layout

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        reads = [etcdrpc.RangeRequest(key=self._path(key)) for key in keys]
        right, rows = self._right(keys), []
        step = OPERATIONS_PER_TXN * TXNS_AT_ONCE
        for first in range(0, len(reads), step):
            some = reads[first : first + step]
            operations = [{"request_range": read} for read in some]
            requests = [
                etcdrpc.TxnRequest(success=operations[start : start + OPERATIONS_PER_TXN])
                for start in range(0, len(some), OPERATIONS_PER_TXN)
            ]
            try:
                txns = self._channel.call_all("KV/Txn", requests, right)
                replies = [each.response_range for txn in txns for each in txn.responses]
            except Refused:
                replies = [self._channel.call("KV/Range", read, right) for read in some]
            rows += [row for reply in replies for row in reply.kvs]
        return self.decode(rows)

    def decode(self, rows: list[Any]) -> dict[Key, Listing]:
        listings = {}
        for kv in rows:
            key = self._layout.key(to_text(kv.key))
            session = f"{kv.lease:x}" if kv.lease else None
            record = decode_record(*key, kv.value)
            listings[key] = Listing(record, session is not None, session, kv.mod_revision)
        return listings

    def attached(self, lease: int) -> list[Key]:
        request = etcdrpc.LeaseTimeToLiveRequest(ID=lease, keys=True)
        paths = map(to_text, self._channel.call("Lease/LeaseTimeToLive", request).keys)
        return [self._layout.key(path) for path in paths if path.startswith(self._layout.root)]

    def publish(
        self, writes: Sequence[tuple[Record, Listing | None]], lease: int | None
    ) -> list[bool]:
        """Write each record whose key is unchanged, and say for each whether it was written.

        If `lease` is None, each key keeps its lease. Naming a lease takes rights on all its keys.
        """
        operations, leased = {}, {"ignore_lease": True} if lease is None else {"lease": lease}
        for record, replacing in writes:
            put = {"key": self._path(record.key), "value": encode_record(record), **leased}
            operations[record.key] = replacing.version if replacing else 0, {"request_put": put}
        written = self._where_unchanged(operations)
        return [record.key in written for record, _ in writes]

    def withdraw(self, listings: Mapping[Key, Listing]) -> None:
        deletes = {key: etcdrpc.DeleteRangeRequest(key=self._path(key)) for key in listings}
        try:
            self._where_unchanged(
                {k: (listings[k].version, {"request_delete_range": deletes[k]}) for k in listings}
            )
        except Refused:
            for key, delete in deletes.items():
                if len(deletes) > 1:
                    self.withdraw({key: listings[key]})
                else:  # etcd is out of space, so nobody can have replaced the record
                    self._channel.call("KV/DeleteRange", delete, self._right([key]))

    def _where_unchanged(self, operations: Mapping[Key, Operation]) -> Collection[Key]:
        """Apply each operation whose key is still at the given version, and return those keys.

        All go into one transaction. If that fails, its reply shows which keys have changed, and the
        other operations are sent again. Nested transactions would need only one request, but some
        etcd releases do not check permissions inside them.
        """
        while operations:
            request = etcdrpc.TxnRequest()
            for key, (version, operation) in operations.items():
                path = self._path(key)
                request.compare.add(key=path, target="MOD", result="EQUAL", mod_revision=version)
                request.success.add(**operation)
                request.failure.add(request_range={"key": path, "keys_only": True})
            reply = self._channel.call("KV/Txn", request, self._right(operations))
            if reply.succeeded:
                break
            rows = (each.response_range.kvs for each in reply.responses)
            unchanged = {
                key: operations[key]
                for key, found in zip(operations, rows, strict=True)
                if operations[key][0] == (found[0].mod_revision if found else 0)
            }
            operations = unchanged if len(unchanged) < len(operations) else {}
        return operations.keys()

    def _path(self, key: Key) -> bytes:
        return to_bytes(self._layout.path(key))

    def _right(self, keys: Collection[Key]) -> str:
        prefixes = sorted({repr(self._layout.path((name, ""))) for name, _ in keys})
        return f"readwrite permission on the prefix {', '.join(prefixes)}"
