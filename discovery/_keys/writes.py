"""Writes that are atomic, are applied at most once, and may depend on a condition."""

import time
from collections.abc import Callable, Mapping

from .._connection import Failover
from .._model import (
    ConfigError,
    DiscoveryError,
    Entry,
    LockLost,
    OutcomeUnknown,
    Overloaded,
    Unavailable,
    check_name,
    client_closed,
)
from .._threads import Backoff, jitter, now
from ..backend import Connection, Holder

Value = bytes | str | None

MAX_BACKOFF = 0.5
FIRST_PAUSE, MAX_PAUSE = 0.001, 0.05  # after a lost race, so that the rivals fall out of step


def to_bytes(key: str, value: object) -> bytes:
    check_name(key, "a key")
    if not isinstance(value, bytes | bytearray | str):
        raise ConfigError(f"the value of {key!r} must be bytes or str, not {type(value)}")
    try:
        return value.encode() if isinstance(value, str) else bytes(value)
    except UnicodeEncodeError:
        raise ConfigError(f"the value of {key!r} is not valid text: pass bytes") from None


class _Commit:
    """One transaction, and whether it may have been applied without our knowing."""

    def __init__(
        self,
        values: Mapping[str, Value],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> None:
        self.values = {
            check_name(key, "a key"): None if value is None else to_bytes(key, value)
            for key, value in values.items()
        }
        self.doubt: Unavailable | None = None
        """The error of a send that got no answer, after which the commit may have been applied."""
        self._versions = versions
        self._lock = lock

    def send(self, connection: Connection) -> bool:
        try:
            return connection.commit(self.values, self._versions, self._lock)
        except Unavailable as error:
            if not isinstance(error, Overloaded):  # an overloaded server has not applied it
                self.doubt = self.doubt or error
            raise

    def unknown(self, what: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"{what} may or may not have been applied, so read it before you try again. No reply"
            f" came: {self.doubt}"
        )


def write(failover: Failover, values: Mapping[str, Value], lock: tuple[str, Holder] | None) -> None:
    if not isinstance(values, Mapping):
        raise ConfigError(f"write takes a dict of keys and values, not a {type(values).__name__}")
    commit = _Commit(values, {}, lock)
    if not (values or lock):
        return
    # A second send could undo someone else's write, so find a working server and send it once.
    failover.ask(lambda connection: connection.ping())
    try:
        with failover.use() as link:
            was_applied = commit.send(link.connection)
    except Unavailable:
        if commit.doubt:
            raise commit.unknown("the write") from commit.doubt
        raise
    if lock and not was_applied:
        raise LockLost(f"nothing was written, because the lock {lock[0]!r} is no longer held")


def update(
    failover: Failover, key: str, change: Callable[[bytes | None], Value], deadline: float
) -> bytes | None:
    pause, backoff = FIRST_PAUSE, Backoff(reset_after=0.0, longest=MAX_BACKOFF)

    def wait_or_raise(error: Unavailable) -> None:
        if failover.closed:
            raise client_closed() from None
        if now() >= deadline:
            raise error
        time.sleep(max(0.0, min(backoff.failed(now()), deadline - now())))

    while True:
        try:
            found = failover.ask(lambda connection: connection.get(key)) or Entry(key, None)
        except Unavailable as error:
            wait_or_raise(error)
            continue
        commit = _Commit({key: change(found.value)}, {key: found.version}, None)
        if commit.values[key] == found.value or _swap(failover, commit, found, wait_or_raise):
            return commit.values[key]
        if now() >= deadline:
            raise Unavailable(f"{key!r} was not updated in time, because others kept changing it")
        time.sleep(jitter(pause, spread=1.0))
        pause = min(2 * pause, MAX_PAUSE)


def _swap(
    failover: Failover, commit: _Commit, old: Entry, wait_or_raise: Callable[[Unavailable], None]
) -> bool:
    """Send the compare-and-swap, and return whether it was applied.

    After a lost reply it is sent again, since at most one of the two can be applied. If the key has
    changed by then, raise `OutcomeUnknown`: another writer could have written the same value.
    """
    try:
        while True:
            try:
                with failover.use() as link:
                    if (was_applied := commit.send(link.connection)) or not commit.doubt:
                        return was_applied
                break
            except Unavailable as error:
                if commit.doubt and not old.version:  # the key may have been created and deleted
                    break
                wait_or_raise(error)
    except DiscoveryError:
        if not commit.doubt:
            raise
    raise commit.unknown(f"the update of {old.key!r}") from commit.doubt
