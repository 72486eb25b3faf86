"""The registry: keys, sessions, and a revision that counts the changes."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from urllib.parse import quote

from discovery.backend import Unavailable

_SCHEMA = """
CREATE TABLE state (revision INTEGER NOT NULL);
INSERT INTO state VALUES (1);
CREATE TABLE sessions (id TEXT PRIMARY KEY, expires_at REAL NOT NULL);
CREATE TABLE keys (
    key TEXT PRIMARY KEY,
    value BLOB NOT NULL,
    session TEXT REFERENCES sessions ON DELETE CASCADE,
    version INTEGER NOT NULL
);
CREATE TRIGGER put AFTER INSERT ON keys BEGIN UPDATE state SET revision = revision + 1; END;
CREATE TRIGGER gone AFTER DELETE ON keys BEGIN UPDATE state SET revision = revision + 1; END;
"""


def create(path: str) -> None:
    """Clients never do this: a file that is missing is an outage, not an empty registry."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(f"BEGIN; {_SCHEMA} COMMIT;")


@contextlib.contextmanager
def transaction(path: str, timeout: float) -> Iterator[sqlite3.Connection]:
    """There is no server, so whoever comes first lets the overdue sessions expire."""
    try:
        db = sqlite3.connect(f"file:{quote(path)}?mode=rw", timeout=timeout, uri=True)
        with contextlib.closing(db), db:
            db.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF; BEGIN IMMEDIATE")
            db.execute("DELETE FROM sessions WHERE expires_at < ?", [time.time()])
            yield db
    except sqlite3.Error as error:
        raise Unavailable(f"{path}: {error}. Make it with discovery_sqlite.create().") from None


def revision(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT revision FROM state").fetchone()[0])


def write(
    db: sqlite3.Connection, key: str, value: bytes | None, session: str | None = None
) -> None:
    """None deletes the key."""
    if value is None:
        db.execute("DELETE FROM keys WHERE key = ?", [key])
    else:
        db.execute("REPLACE INTO keys VALUES (?, ?, ?, ?)", [key, value, session, revision(db)])


def under(db: sqlite3.Connection, prefix: str) -> list[tuple[str, bytes, str | None, int]]:
    return db.execute("SELECT * FROM keys WHERE instr(key, ?) = 1", [prefix]).fetchall()
