"""The backend interface, implemented with etcd's gRPC API."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from discovery.backend import (
    AccessDenied,
    Batch,
    Connection,
    Drain,
    Entry,
    Holder,
    Inspection,
    Key,
    Layout,
    Listing,
    LockView,
    Position,
    Prefix,
    Record,
    Refused,
    Roster,
    Service,
    SessionExpired,
    Settings,
    Stream,
    Target,
    paced,
)

from . import locks, transactions
from .channel import Channel
from .keys import key_range, to_bytes, to_text
from .members import MemberPoller
from .messages import etcdrpc
from .pages import Pager, read_right, size_of
from .records import OPERATIONS_PER_TXN, Records
from .stream import EtcdStream
from .versions import caveats

_ENDS_BY_ITSELF = (AccessDenied, Refused, SessionExpired)


class EtcdConnection(Connection):
    has_one_revision = True
    proof_batch = write_batch = OPERATIONS_PER_TXN

    def __init__(
        self, channel: Channel, layout: Layout, settings: Settings, members: MemberPoller
    ) -> None:
        self._pager = Pager(channel, settings)
        self._members = members
        self._channel = channel
        self._layout = layout
        self._records = Records(channel, layout)
        self._settings = settings

    def read(self, target: Target) -> Batch:
        return self.audit(target, 0, values=True)

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        decode = self._layout.decoder(target)
        revision, rows = self._pager.scan(self._layout.prefix(target), revision, values=values)
        entries, sizes = [], []
        for kv in paced(rows):
            key, value = kv.key, kv.value
            entries.append(decode(to_text(key), value if values else None, kv.mod_revision))
            sizes.append(size_of(key, value))
        return Batch(revision, entries, complete=True, sizes=sizes)

    def follow(self, target: Target, revision: int) -> Stream:
        prefix, decode = self._layout.prefix(target), self._layout.decoder(target)
        return EtcdStream(self._channel, prefix, decode, revision)

    def probe(self, target: Target) -> int:
        # Every linearizable reply has the store's revision, so ask about one key only.
        start, _ = key_range(self._layout.prefix(target))
        reply = self._range(target, etcdrpc.RangeRequest(key=start, count_only=True))
        return int(reply.header.revision)

    def confirm(self, target: Target, position: Position) -> int | None:
        reply = self._range(target, self._if_unchanged(target, position))
        return _confirmed(reply, reply.header.revision, position)

    def confirm_many(self, held: Sequence[tuple[Target, Position]]) -> list[int | None]:
        if len(held) == 1:  # a plain read works even when etcd refuses transactions
            return [self.confirm(*held[0])]
        reads = [{"request_range": self._if_unchanged(*each)} for each in held]
        reply = self._channel.call("KV/Txn", etcdrpc.TxnRequest(success=reads), "read permission")
        return [
            _confirmed(each.response_range, reply.header.revision, position)
            for each, (_, position) in zip(reply.responses, held, strict=True)
        ]

    def registry_id(self, timeout: float) -> str | None:
        request = etcdrpc.MemberListRequest()
        try:
            reply = self._channel.call(
                "Cluster/MemberList", request, timeout=timeout, needs_leader=False
            )
        except AccessDenied:  # some releases list members only for root, but any reply has the id
            lease = etcdrpc.LeaseTimeToLiveRequest(ID=1)
            reply = self._channel.call("Lease/LeaseTimeToLive", lease, timeout=timeout)
        return f"the etcd cluster {id:x}" if (id := reply.header.cluster_id) else None

    def members(self, timeout: float) -> Roster:
        return self._members.poll(timeout)

    def version(self) -> tuple[str, str | None]:
        request, right = etcdrpc.StatusRequest(), "the right to read the status (root)"
        number = str(self._channel.call("Maintenance/Status", request, right).version)
        return number, caveats(number)

    def service_names(self) -> list[str]:
        def past_its_service(key: bytes) -> bytes:
            name = self._layout.service_of(to_text(key))
            if name is None or self._layout.may_nest:
                return key + b"\0"
            return key_range(self._layout.prefix(Service(name)))[1]

        paths = map(to_text, self._pager.skim(self._layout.root, past_its_service))
        return list(self._layout.services(paths))

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        prefix = self._layout.root if name is None else self._layout.prefix(Service(name))
        _, rows = self._pager.scan(prefix, 0, values=True)
        return self._layout.inspect((to_text(kv.key), kv.value) for kv in rows)

    def put(self, key: str, value: bytes) -> None:
        self._write("KV/Put", etcdrpc.PutRequest(key=to_bytes(key), value=value), key)

    def delete(self, key: str) -> None:
        self._write("KV/DeleteRange", etcdrpc.DeleteRangeRequest(key=to_bytes(key)), key)

    def get(self, key: str) -> Entry | None:
        return transactions.get(self._channel, key)

    def commit(
        self,
        values: Mapping[str, bytes | None],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> bool:
        return transactions.commit(self._channel, values, versions, lock)

    def open_session(self) -> str:
        return self.open_lock_session(self._settings.ttl)

    def open_lock_session(self, ttl: float) -> str:
        request = etcdrpc.LeaseGrantRequest(TTL=math.ceil(ttl))
        return f"{self._channel.call('Lease/LeaseGrant', request).ID:x}"

    def renew_session(self, session: str) -> None:
        if self._channel.keep_alive(int(session, 16)) <= 0:
            raise SessionExpired(f"etcd at {self._channel.endpoint} has no lease {session}")

    def close_session(self, session: str) -> None:
        self._channel.call("Lease/LeaseRevoke", etcdrpc.LeaseRevokeRequest(ID=int(session, 16)))

    def ping(self) -> None:
        self._channel.ping()

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return self._records.listings(keys)

    def all_listings(self) -> dict[Key, Listing]:
        _, rows = self._pager.scan(self._layout.root, 0, values=True)
        return self._records.decode(list(rows))

    def attached(self, session: str) -> Collection[Key]:
        return self._records.attached(int(session, 16))

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        return self.publish_many([(record, replacing)], session)[0]

    def publish_many(
        self, writes: Sequence[tuple[Record, Listing | None]], session: str | None
    ) -> list[bool]:
        assert session is not None
        return self._records.publish(writes, int(session, 16))

    def set_drain(self, listing: Listing, drain: Drain | None) -> None:
        assert listing.record
        record = attrs.evolve(listing.record, drain=drain, acknowledged=False)
        self._records.publish([(record, listing)], lease=None)

    def withdraw(self, key: Key, listing: Listing) -> None:
        self.withdraw_many({key: listing})

    def withdraw_many(self, listings: Mapping[Key, Listing]) -> None:
        self._records.withdraw(listings)

    def view_lock(self, name: str, session: str | None) -> LockView:
        return locks.view(self._channel, name, session)

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        return locks.contend(self._channel, name, value, session)

    def leave_lock(self, name: str, session: str) -> bool:
        return locks.leave(self._channel, name, session)

    def end_locks(self, claims: Sequence[tuple[str, str]]) -> None:
        """Revoke the leases, which also deletes their lock keys."""
        requests = [etcdrpc.LeaseRevokeRequest(ID=int(session, 16)) for _, session in claims]
        for first in range(0, len(requests), self.write_batch):
            some = requests[first : first + self.write_batch]
            self._channel.call_all("Lease/LeaseRevoke", some, "", ignoring=_ENDS_BY_ITSELF)

    def follow_lock(self, target: Prefix, revision: int) -> Stream:
        # Start after `revision`: etcd serves a watch that starts in the past only every 100 ms.
        return EtcdStream(self._channel, target.prefix, Entry, revision, start_at=revision + 1)

    def close(self) -> None:
        self._channel.close()
        self._members.close()

    def _if_unchanged(self, target: Target, position: Position) -> Any:
        # A put shows as a key that passes the filter. A delete shows in the count, which
        # ignores the filter.
        start, end = key_range(self._layout.prefix(target))
        return etcdrpc.RangeRequest(
            key=start,
            range_end=end,
            min_mod_revision=position.revision + 1,
            limit=1,
            keys_only=True,
        )

    def _range(self, target: Target, request: Any) -> Any:
        return self._channel.call("KV/Range", request, read_right(self._layout.prefix(target)))

    def _write(self, method: str, request: Any, key: str) -> None:
        self._channel.call(method, request, f"write permission on the key {key!r}")


def _confirmed(reply: Any, revision: int, position: Position) -> int | None:
    same = not reply.kvs and reply.count == position.size and revision >= position.revision
    return revision if same else None
