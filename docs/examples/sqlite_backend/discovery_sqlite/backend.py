"""The backend interface in SQL."""

import contextlib
import sqlite3
import time
import uuid
from collections.abc import Collection

from discovery.backend import (
    Backend,
    Batch,
    Connection,
    Endpoint,
    Key,
    Layout,
    Listing,
    PollingStream,
    Record,
    SessionExpired,
    Settings,
    Stream,
    Target,
    Unavailable,
    decode_record,
    encode_record,
)

from .database import revision, transaction, under, write

POLL = 0.05


class SqliteBackend(Backend):
    transports = ("unix",)  # an endpoint is a path
    options = scope_options = ("root",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, default_transport="unix")

    def connect(self, endpoint: Endpoint) -> Connection:
        return SqliteConnection(endpoint.host, self.settings)


class SqliteConnection(Connection):
    has_one_revision = True  # so watches share their polls and their proofs

    def __init__(self, path: str, settings: Settings) -> None:
        self._path = path
        self._settings = settings
        self._layout = Layout(settings)
        self._closed = False

    def read(self, target: Target) -> Batch:
        with self._request() as db:
            current, rows = revision(db), under(db, self._layout.prefix(target))
        decode = self._layout.decoder(target)
        entries = [decode(key, value, version) for key, value, _, version in rows]
        return Batch(current, entries, complete=True)

    def follow(self, target: Target, revision: int) -> Stream:
        return PollingStream(self, target, revision, POLL)  # SQLite has no events

    def put(self, key: str, value: bytes) -> None:
        with self._request() as db:
            write(db, key, value)

    def delete(self, key: str) -> None:
        with self._request() as db:
            write(db, key, None)

    def open_session(self) -> str:
        session = uuid.uuid4().hex
        with self._request() as db:
            db.execute("INSERT INTO sessions VALUES (?, ?)", [session, self._expiry()])
        return session

    def renew_session(self, session: str) -> None:
        with self._request() as db:
            self._renew(db, session)

    def close_session(self, session: str) -> None:
        with self._request() as db:
            db.execute("DELETE FROM sessions WHERE id = ?", [session])

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return {key: listing for key, listing in self.all_listings().items() if key in keys}

    def all_listings(self) -> dict[Key, Listing]:
        listings = {}
        with self._request() as db:
            for path, value, session, version in under(db, self._layout.root):
                key = self._layout.key(path)
                record = decode_record(*key, value)
                listings[key] = Listing(record, session is not None, session, version)
        return listings

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        with self._request() as db:
            self._renew(db, session)
            return self._swap(db, record.key, replacing, encode_record(record), session)

    def withdraw(self, key: Key, listing: Listing) -> None:
        with self._request() as db:
            self._swap(db, key, listing, None, None)

    def close(self) -> None:
        self._closed = True

    def _request(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        if self._closed:
            raise Unavailable(f"the connection to {self._path} is closed")
        return transaction(self._path, self._settings.timeout)

    def _expiry(self) -> float:
        return time.time() + self._settings.ttl

    def _renew(self, db: sqlite3.Connection, session: str | None) -> None:
        renewal = "UPDATE sessions SET expires_at = ? WHERE id = ?"
        if not db.execute(renewal, [self._expiry(), session]).rowcount:
            raise SessionExpired(f"{self._path} has no session {session}")

    def _swap(
        self,
        db: sqlite3.Connection,
        key: Key,
        old: Listing | None,
        new: bytes | None,
        session: str | None,
    ) -> bool:
        path = self._layout.path(key)
        row = db.execute("SELECT version FROM keys WHERE key = ?", [path]).fetchone()
        unchanged: bool = row == (old and (old.version,))
        if unchanged:
            write(db, path, new, session)
        return unchanged
