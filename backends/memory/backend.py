"""The backend interface over a `Store`."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from discovery import Member
from discovery.backend import (
    Backend,
    Batch,
    Capability,
    Connection,
    Endpoint,
    Entry,
    HistoryGone,
    Holder,
    Key,
    Layout,
    Listing,
    LockView,
    Position,
    Record,
    Roster,
    Settings,
    Stream,
    Target,
    Unavailable,
    decode_record,
    encode_record,
    paced,
)

from .store import Row, Store

_stores: dict[str, Store] = {}


class MemoryBackend(Backend):
    """Clients in one process that give the same name share a registry."""

    options = scope_options = ("root",)
    capabilities = frozenset(Capability)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        name = self.endpoints[0].host if settings.url.hosts else "default"
        self.endpoints = (Endpoint(name, 0),)
        self.store = _stores.setdefault(name, Store())
        self.layout = Layout(settings)

    def connect(self, endpoint: Endpoint) -> Connection:
        return MemoryConnection(self)

    def service_layout(self) -> Layout:
        return self.layout


class MemoryConnection(Connection):
    has_one_revision = True

    def __init__(self, backend: MemoryBackend) -> None:
        self.closed = False
        self.store = backend.store
        self.layout = backend.layout
        self._name = f"memory://{backend.endpoints[0]}"
        self._ttl = backend.settings.ttl

    @contextlib.contextmanager
    def request(self) -> Iterator[Store]:
        with self.store.changed:
            if self.closed or not self.store.available:
                raise Unavailable(f"{self._name} is down")
            self.store.reap()
            yield self.store

    def read(self, target: Target) -> Batch:
        with self.request() as store:
            revision, rows = store.revision, dict(store.rows)
        return self._batch(target, revision, rows)

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        with self.request() as store:
            rows = store.rows_at(revision)
        return self._batch(target, revision, rows)

    def follow(self, target: Target, revision: int) -> Stream:
        return MemoryStream(self, target, revision)

    def probe(self, target: Target) -> int:
        with self.request() as store:
            return store.revision

    def confirm(self, target: Target, position: Position) -> int | None:
        """Confirm from the history, which unlike a read takes no longer for a large target."""
        prefix = self.layout.prefix(target)
        with contextlib.suppress(HistoryGone), self.request() as store:
            paths = (path for _, edits in store.since(position.revision) for path in edits)
            return None if any(path.startswith(prefix) for path in paths) else store.revision
        return super().confirm(target, position)

    def members(self, timeout: float) -> Roster:
        with self.request() as store:
            return Roster([Member("memory", "memory", (self._name,), True, True)], store.revision)

    def service_names(self) -> list[str]:
        with self.request() as store:
            return list(self.layout.services(sorted(store.rows)))

    def put(self, key: str, value: bytes) -> None:
        with self.request() as store:
            store.commit({key: value})

    def delete(self, key: str) -> None:
        with self.request() as store:
            store.commit({key: None})

    def get(self, key: str) -> Entry | None:
        with self.request() as store:
            return Entry(key, row.value, row.version) if (row := store.rows.get(key)) else None

    def commit(
        self,
        values: Mapping[str, bytes | None],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> bool:
        if lock:
            versions = {**versions, f"{lock[0]}/{lock[1].session}": lock[1].token}
        with self.request() as store:
            rows = ((store.rows.get(key), version) for key, version in versions.items())
            if holds := all((row.version if row else 0) == version for row, version in rows):
                store.commit(values)
            return holds

    def open_session(self) -> str:
        with self.request() as store:
            return store.open_session(self._ttl)

    def renew_session(self, session: str) -> None:
        with self.request() as store:
            store.renew_session(session)

    def close_session(self, session: str) -> None:
        with self.request() as store:
            store.close_session(session)

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        with self.request() as store:
            rows = {key: store.rows.get(self.layout.path(key)) for key in keys}
        return {key: _listing(key, row) for key, row in rows.items() if row}

    def all_listings(self) -> dict[Key, Listing]:
        with self.request() as store:
            rows = [
                (path, row) for path, row in store.rows.items() if path.startswith(self.layout.root)
            ]
        keyed = ((self.layout.key(path), row) for path, row in rows)
        return {key: _listing(key, row) for key, row in keyed}

    def attached(self, session: str) -> Collection[Key]:
        with self.request() as store:
            return [self.layout.key(p) for p, row in store.rows.items() if row.session == session]

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        return self._swap(record.key, replacing, encode_record(record), session)

    def withdraw(self, key: Key, listing: Listing) -> None:
        self._swap(key, listing, None, None)

    def open_lock_session(self, ttl: float) -> str:
        with self.request() as store:
            return store.open_session(ttl)

    def view_lock(self, name: str, session: str | None) -> LockView:
        with self.request() as store:
            return LockView.of_queue(name, store.contenders(name), session, store.revision)

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        with self.request() as store:
            if (key := f"{name}/{session}") not in store.rows:
                store.commit({key: value}, session)
            return self.view_lock(name, session)

    def leave_lock(self, name: str, session: str) -> bool:
        with self.request() as store:
            had_its_key = (key := f"{name}/{session}") in store.rows
            store.commit({key: None})
            return had_its_key

    def close(self) -> None:
        with self.store.changed:
            self.closed = True
            self.store.changed.notify_all()

    def _swap(self, key: Key, old: Listing | None, new: bytes | None, session: str | None) -> bool:
        path = self.layout.path(key)
        with self.request() as store:
            row = store.rows.get(path)
            unchanged = (row.version if row else 0) == (old.version if old else 0)
            if unchanged:
                store.commit({path: new}, session)
            return unchanged

    def _batch(self, target: Target, revision: int, rows: dict[str, Row]) -> Batch:
        prefix, decode = self.layout.prefix(target), self.layout.decoder(target)
        entries = [
            decode(path, row.value, row.version)
            for path, row in paced(rows.items())
            if path.startswith(prefix)
        ]
        return Batch(revision, entries, complete=True)


class MemoryStream(Stream):
    def __init__(self, connection: MemoryConnection, target: Target, revision: int) -> None:
        self._connection = connection
        self._target = target
        self._revision = revision
        self._outages = connection.store.outages
        self._closed = False

    def __iter__(self) -> Iterator[Batch]:
        layout = self._connection.layout
        prefix, decode = layout.prefix(self._target), layout.decoder(self._target)
        while True:
            with self._connection.request() as store:
                if self._closed or store.outages != self._outages:
                    return
                next_expiry = store.reap()
                news = store.since(self._revision)
                if not news:
                    store.changed.wait(next_expiry)
            for revision, edits in news:
                self._revision = revision
                if entries := [
                    decode(path, edit.after.value if edit.after else None, revision)
                    for path, edit in edits.items()
                    if path.startswith(prefix)
                ]:
                    yield Batch(revision, entries)

    def close(self) -> None:
        with self._connection.store.changed:
            self._closed = True
            self._connection.store.changed.notify_all()


def _listing(key: Key, row: Row) -> Listing:
    record = decode_record(*key, row.value)
    return Listing(record, row.session is not None, row.session, row.version)
