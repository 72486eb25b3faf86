"""The requests that the core makes of a registry."""

import abc
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs

from .._model import (
    AccessDenied,
    Batch,
    Drain,
    Inspection,
    Key,
    Malformed,
    Prefix,
    Record,
    Refused,
    Roster,
    Service,
    SessionExpired,
    Target,
    as_offered,
)
from ._locks import LockView


class Position(NamedTuple):
    """What a watch holds."""

    revision: int
    """The watch's cursor: it has every change up to this revision."""
    snapshot: Mapping[str, Any]
    size: int
    """The number of keys, malformed ones included."""

    def holds(self, batch: Batch) -> bool:
        """Whether a complete batch has the snapshot's contents."""
        offered = ((key, as_offered(value)) for key, value, _ in batch.entries)
        values = {key: value for key, value in offered if not isinstance(value, Malformed)}
        return values == dict(self.snapshot)


@attrs.frozen
class Listing:
    """What the registry holds under an instance's name and id."""

    record: Record | None
    """None if something other than this library wrote it."""
    alive: bool
    """Whether a session or a heartbeat is keeping it alive."""
    session: str | None = None
    version: int = 0
    partial: bool = False
    """Whether its writing broke off, so that its drain may be what is missing."""


class Failing(NamedTuple):
    """A record whose check fails, and what the agent has under its key."""

    record: Record
    reason: str
    replacing: Listing | None


class Stream(abc.ABC):
    """The changes to one target, in order, for as long as the connection lasts."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]:
        """Block for each batch. It needs no deadline, since the core detects a dead stream."""

    @abc.abstractmethod
    def close(self) -> None:
        """Make the iterator end or raise at once. Called from any thread, maybe repeatedly."""

    def is_receiving(self) -> bool:
        """Whether a batch has begun to arrive. The core then waits for it, however long it is."""
        return False

    def end_within(self, seconds: float) -> bool:
        """Return True to promise that the iterator ends or raises when that time is about over.

        The core says so before it iterates, and otherwise closes the stream for the next audit.
        """
        return False


class Connection(abc.ABC):
    """A connection to one endpoint, used by several threads at once.

    Only `read` and `follow` must be written. The other groups of methods are capabilities.
    """

    has_one_revision: ClassVar[bool] = False
    """Whether a probe's result holds for every target, so that watches can share it."""
    proves_by_contents: ClassVar[bool] = False
    """Whether a target can differ from what its stream has delivered at the same revision.

    The core then trusts no cursor. It compares contents whenever a probe's result has moved, and
    takes each audit for a read of the present.
    """
    proof_batch: ClassVar[int] = 1
    """The most targets that `probe_many` and `confirm_many` get at once."""
    write_batch: ClassVar[int] = 1
    """The most records that `publish_many` and its kin get at once."""

    # Watching

    @abc.abstractmethod
    def read(self, target: Target) -> Batch:
        """The complete state, as a quorum has it now. Denied must never look like empty."""

    @abc.abstractmethod
    def follow(self, target: Target, revision: int) -> Stream:
        """What happens after `revision`, as deltas or as complete states. Does not block."""

    def probe(self, target: Target) -> int:
        """From a quorum, a revision at or after the target's latest change."""
        return self.read(target).revision

    def confirm(self, target: Target, position: Position) -> int | None:
        """The current revision if, by a quorum, the target is still as `position` has it."""
        batch = self.read(target)
        return batch.revision if position.holds(batch) else None

    def probe_many(self, targets: Sequence[Target]) -> list[int]:
        """After an error that may concern only one of a batch, the core repeats it in halves."""
        return [self.probe(target) for target in targets]

    def confirm_many(self, held: Sequence[tuple[Target, Position]]) -> list[int | None]:
        return [self.confirm(target, position) for target, position in held]

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        """The complete state at `revision`, or the current one if the registry keeps no history.

        Unless `values` is set, the entries of a batch at `revision` may have None for a value.
        The core then compares their versions.
        """
        return self.read(target)

    def ping(self) -> None:
        """Get any answer from a quorum. It is the heartbeat of a client that has no session."""
        self.probe(Service("discovery-ping"))

    def registry_id(self, timeout: float) -> str | frozenset[str] | None:
        """Which registry this endpoint belongs to, in words for an error. It needs no quorum.

        The core does not fail over from one registry to another. None says that it is unknown. A
        registry without an id may give a set, such as of its servers: sets that overlap are one.
        """
        return None

    def version(self) -> tuple[str, str | None]:
        """The server's version, and what an operator should know about it."""
        raise Refused("this kind of registry does not tell its version")

    def close(self) -> None:  # noqa: B027
        """Release everything, and make calls that are under way raise `Unavailable` at once."""

    # For operators

    def service_names(self) -> list[str]:
        """The names of all services that have a record. Denied must never look like empty."""
        if type(self).all_listings is Connection.all_listings:
            raise _missing("service_names")
        return list({name for name, _ in self.all_listings()})

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        """Each record of one service, or of all, including those that watchers leave out."""
        for each in self.service_names() if name is None else [name]:
            yield from (Inspection.of(each, entry) for entry in self.read(Service(each)).entries)

    # Capability.KEYS. With it, a target may also be a `Prefix`.

    def put(self, key: str, value: bytes) -> None:
        raise _missing("put")

    def delete(self, key: str) -> None:
        raise _missing("delete")

    # Capability.SESSIONS

    def open_session(self) -> str:
        """Start a session that lasts `settings.ttl`, or the registry's minimum."""
        raise _missing("open_session")

    def renew_session(self, session: str) -> None:
        """Raises `SessionExpired` if the registry no longer knows it."""
        raise _missing("renew_session")

    def close_session(self, session: str) -> None:
        raise _missing("close_session")

    # Capability.REGISTRATION

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """What is registered under those of the (name, id) pairs that exist."""
        raise _missing("listings")

    def all_listings(self) -> dict[Key, Listing]:
        """Everything that is registered, so that a registrar can find its owner's records."""
        raise _missing("all_listings")

    def attached(self, session: str) -> Collection[Key]:
        """The records that the session keeps alive. The core removes those that nobody wants."""
        return ()

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        """Write a record that lasts as long as the session. Raises `SessionExpired`.

        Return False, and write nothing, if what is there is no longer `replacing`.
        """
        raise _missing("publish")

    def withdraw(self, key: Key, listing: Listing) -> None:
        """Remove the record, unless it has been replaced since `listing` was read."""
        raise _missing("withdraw")

    def publish_many(
        self, writes: Sequence[tuple[Record, Listing | None]], session: str | None
    ) -> list[bool]:
        return [self.publish(record, session, replacing) for record, replacing in writes]

    def withdraw_many(self, listings: Mapping[Key, Listing]) -> None:
        for key, listing in listings.items():
            self.withdraw(key, listing)

    def set_drain(self, listing: Listing, drain: Drain | None) -> None:
        """Put an operator's order on another process's record, or take it off.

        This may do nothing if the record has changed, so the caller looks again.
        """
        assert listing.record
        record = attrs.evolve(listing.record, drain=drain, acknowledged=False)
        self.publish(record, listing.session, listing)

    # Capability.LOCKS

    def open_lock_session(self, ttl: float) -> str:
        """A session whose lock nobody else gets for `ttl` after each `renew_session`."""
        raise _missing("open_lock_session")

    def view_lock(self, name: str, session: str | None) -> LockView:
        raise _missing("view_lock")

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        """Take the lock, or a place in line. It is safe to repeat. Raises `SessionExpired`."""
        raise _missing("contend")

    def leave_lock(self, name: str, session: str) -> bool:
        """Give up the lock, or the place in line. Say whether the session still had that."""
        raise _missing("leave_lock")

    def end_locks(self, claims: Sequence[tuple[str, str]]) -> None:
        """For any number of names and sessions, leave the lock and close the session."""
        for name, session in claims:
            # Whatever cannot be ended is gone already, or expires.
            with contextlib.suppress(AccessDenied, Refused):
                self.leave_lock(name, session)
            with contextlib.suppress(AccessDenied, Refused, SessionExpired):
                self.close_session(session)

    def follow_lock(self, target: Prefix, revision: int) -> Stream:
        """As `follow`. It may miss a change now and then, if that makes it quicker."""
        return self.follow(target, revision)

    # Capability.MEMBERS

    def members(self, timeout: float) -> Roster:
        """The registry's servers. Polled twice a second; each request gets only `timeout`."""
        raise Refused("this kind of registry cannot list its members")


def _missing(method: str) -> Refused:
    return Refused(f"this kind of registry cannot do that: its backend has no {method}()")


class AgentConnection(Connection):
    """A connection to a registry like Consul, where one endpoint, the agent, holds each record.

    Heartbeats keep such a record alive, not a session, and `listings` is only the agent's view.
    """

    @abc.abstractmethod
    def heartbeat(self, record: Record) -> None:
        """Keep a record alive for another `ttl`. Raises `SessionExpired` if it is gone."""

    @abc.abstractmethod
    def catalog(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """This agent's records as other clients see them, from a quorum.

        Where watchers prefer another agent's newer record with the same key, give that one.
        """

    @abc.abstractmethod
    def evict(self, record: Record) -> None:
        """Take other agents' copies that `record.covers` out of the catalog."""

    def report_failing(self, failing: Sequence[Failing]) -> None:
        """Keep these from watchers. It is called each round, and by default withdraws them."""
        self.withdraw_many({each.record.key: each.replacing for each in failing if each.replacing})

    def heartbeat_many(self, records: Sequence[Record]) -> list[bool]:
        """`heartbeat` each record, and say for each whether it was still there."""
        known = []
        for record in records:
            try:
                self.heartbeat(record)
                known.append(True)
            except SessionExpired:
                known.append(False)
        return known

    def evict_many(self, records: Sequence[Record], *, everywhere: bool) -> None:
        """`evict` any number of them.

        With `everywhere` they have been withdrawn instead: take their own incarnation's copies out
        of the catalog, on any node. That only hastens their expiry, so by default it is left out.
        """
        if not everywhere:
            for record in records:
                self.evict(record)
