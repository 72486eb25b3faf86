"""An etcd watch as a stream of whole revisions."""

from collections.abc import Callable, Iterator
from typing import Any

from discovery.backend import Batch, Entry, HistoryGone, Stream, paced

from .calls import Call, Rejected
from .channel import Channel
from .keys import key_range, to_text
from .messages import etcdrpc
from .pages import read_right, size_of

_DELETE = 1


class EtcdStream(Stream):
    def __init__(
        self,
        channel: Channel,
        prefix: str,
        decode: Callable[[str, bytes | None, int], Entry],
        revision: int,
        start_at: int = 0,
    ) -> None:
        self._start_at = start_at
        self._channel = channel
        self._decode = decode
        self._revision = revision
        self._right = read_right(prefix)
        self._start, self._end = key_range(prefix)
        self._call: Call | None = None
        self._closed = False

    def __iter__(self) -> Iterator[Batch]:
        # Start at the last revision seen, not after it. Before 3.4.36 and 3.5.18, a watch that
        # starts at the compaction revision silently loses a delete made in that revision.
        start_at = max(self._revision, self._start_at)
        create = {"key": self._start, "range_end": self._end, "start_revision": start_at}
        request = etcdrpc.WatchRequest(create_request=create)
        # The watch stays open without a quorum. Freshness proofs and lock renewals notice the loss.
        with self._channel.stream("Watch/Watch", request, self._right, needs_leader=False) as call:
            self._call = call
            while not self._closed and (reply := call.next()) is not None:
                if reply.canceled or reply.compact_revision:
                    raise self._refusal(reply)
                # The header's revision can be ahead of the events, so it is unsafe to resume from.
                yield from self._batches(reply.events)

    def is_receiving(self) -> bool:
        return self._call is not None and self._call.is_receiving

    def close(self) -> None:
        self._closed = True
        if self._call is not None:
            self._call.cancel()

    def _batches(self, events: Any) -> Iterator[Batch]:
        """Yield a batch per revision. etcd splits none across replies unless `fragment` is set."""
        entries: list[Entry] = []
        sizes: list[int] = []
        for event in paced(events):
            kv = event.kv
            revision = kv.mod_revision
            if revision > self._revision:
                if entries:
                    yield Batch(self._revision, entries, False, sizes)
                entries, sizes, self._revision = [], [], revision
            elif not entries:
                continue  # an event of a revision that was already delivered
            key, value = kv.key, None if event.type == _DELETE else kv.value
            entries.append(self._decode(to_text(key), value, revision))
            sizes.append(0 if value is None else size_of(key, value))
        if entries:
            yield Batch(self._revision, entries, False, sizes)

    def _refusal(self, reply: Any) -> Exception:
        endpoint = self._channel.endpoint
        if reply.compact_revision:
            return HistoryGone(
                f"etcd at {endpoint} has compacted its history up to revision"
                f" {reply.compact_revision}, past {self._revision}. Reading it again."
            )
        return Rejected(reply.cancel_reason or "the watch was cancelled")
