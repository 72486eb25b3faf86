"""A key-value store that behaves like etcd: revisions, history, compaction and sessions."""

import itertools
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from discovery.backend import HistoryGone, Holder, SessionExpired
from discovery.toolkit import PerProcess

MAX_HISTORY = 10_000


class Row(NamedTuple):
    value: bytes
    version: int
    session: str | None


class Edit(NamedTuple):
    before: Row | None
    after: Row | None


class Store:
    """The registry's data, guarded by the re-entrant condition `changed`.

    Every method acquires `changed`, and each commit notifies it. The store has no thread, so each
    request first calls `reap` to expire the overdue sessions.
    """

    def __init__(self) -> None:
        self._changed: PerProcess[threading.Condition] = PerProcess(lambda _: threading.Condition())
        self.available = True
        self.outages = 0
        self.revision = 1
        self.rows: dict[str, Row] = {}
        self._history: dict[int, dict[str, Edit]] = {}
        self.compacted = 1
        self._sessions: dict[str, tuple[float, float]] = {}  # id -> ttl, deadline
        self._session_ids = itertools.count(0x7A << 56)  # like etcd's lease ids

    @property
    def changed(self) -> threading.Condition:
        return self._changed.get()

    def commit(self, values: Mapping[str, bytes | None], session: str | None = None) -> None:
        """Write several keys in one revision. A value of None deletes its key."""
        with self.changed:
            if session is not None and session not in self._sessions:
                raise SessionExpired(f"memory:// does not know the session {session}")
            edits = {
                key: Edit(
                    self.rows.get(key),
                    None if value is None else Row(value, self.revision + 1, session),
                )
                for key, value in values.items()
                if value is not None or key in self.rows
            }
            if not edits:
                return
            for key, edit in edits.items():
                _set(self.rows, key, edit.after)
            self.revision += 1
            self._history[self.revision] = edits
            self.compact(self.revision - MAX_HISTORY)
            self.changed.notify_all()

    def rows_at(self, revision: int) -> dict[str, Row]:
        with self.changed:
            rows = dict(self.rows)
            for _, edits in reversed(self.since(revision)):
                for key, edit in edits.items():
                    _set(rows, key, edit.before)
            return rows

    def since(self, revision: int) -> list[tuple[int, dict[str, Edit]]]:
        with self.changed:
            if not self.compacted <= revision <= self.revision:
                raise HistoryGone(f"memory:// has no history from revision {revision} on")
            return [(each, self._history[each]) for each in range(revision + 1, self.revision + 1)]

    def open_session(self, ttl: float) -> str:
        with self.changed:
            session = f"{next(self._session_ids):x}"
            self._sessions[session] = ttl, time.monotonic() + ttl
            self.changed.notify_all()  # streams recompute when the next session expires
            return session

    def renew_session(self, session: str) -> None:
        with self.changed:
            if session not in self._sessions:
                raise SessionExpired(f"memory:// does not know the session {session}")
            ttl, _ = self._sessions[session]
            self._sessions[session] = ttl, time.monotonic() + ttl

    def close_session(self, session: str) -> None:
        with self.changed:
            self._sessions.pop(session, None)
            self.commit({key: None for key, row in self.rows.items() if row.session == session})

    def contenders(self, lock: str) -> list[Holder]:
        with self.changed:
            rows = ((session, self.rows.get(f"{lock}/{session}")) for session in self._sessions)
            return [Holder(session, row.version, row.value) for session, row in rows if row]

    def reap(self) -> float | None:
        """Close overdue sessions. Return the seconds until the next could expire, or None."""
        with self.changed:
            now = time.monotonic()
            for session, (_, deadline) in list(self._sessions.items()):
                if deadline <= now:
                    self.close_session(session)
            return min((deadline - now for _, deadline in self._sessions.values()), default=None)

    # Simulating what happens to real registries

    def compact(self, revision: int | None = None) -> None:
        """Forget the history up to `revision`, or all of it."""
        with self.changed:
            while self.compacted < (self.revision if revision is None else revision):
                self.compacted += 1
                del self._history[self.compacted]

    def expire_sessions(self) -> None:
        with self.changed:
            for session in list(self._sessions):
                self.close_session(session)

    def drop_streams(self) -> None:
        with self.changed:
            self.outages += 1
            self.changed.notify_all()

    def stop(self) -> None:
        """Break every stream, and fail every request until `start`."""
        with self.changed:
            self.available = False
            self.drop_streams()

    def start(self) -> None:
        with self.changed:
            if not self.available:
                for session in self._sessions:  # a new etcd leader gives each lease a full TTL
                    self.renew_session(session)
            self.available = True

    def wipe(self) -> None:
        """Lose everything, and count revisions from the start."""
        with self.changed:
            self.rows, self._history, self._sessions = {}, {}, {}
            self.revision = self.compacted = 1
            self.drop_streams()


def _set(rows: dict[str, Row], key: str, row: Row | None) -> None:
    if row is None:
        rows.pop(key, None)
    else:
        rows[key] = row
