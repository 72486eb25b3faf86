"""The requests by which the core watches a registry."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from .._formats import Inspection, Malformed, as_offered
from .._model import Batch, Entry, Prefix, Service, Target
from ._capabilities import Keys, MemberList, missing
from ._locks import Holder, Locks
from ._publishing import Publishing


class Position(NamedTuple):
    """A watch's copy of its target, and the revision that the copy has reached."""

    revision: int
    """The watch's cursor: it has every change up to this revision."""
    snapshot: Mapping[str, Any]
    size: int
    """The number of keys, malformed ones included."""
    context: Any = None
    """The `context` of the last batch that the watch applied."""

    def holds(self, batch: Batch) -> bool:
        """Whether a complete batch has the snapshot's contents, not counting malformed records."""
        offered = ((key, as_offered(value)) for key, value, _ in batch.entries)
        values = {key: value for key, value in offered if not isinstance(value, Malformed)}
        return values == dict(self.snapshot)


class Stream(abc.ABC):
    """The changes to one target, in order, for as long as the connection lasts."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]:
        """Yield each batch as it arrives. No deadline is needed: the core detects a dead stream."""

    @abc.abstractmethod
    def close(self) -> None:
        """Make the iterator end or raise at once. Called from any thread, maybe repeatedly."""

    def is_receiving(self) -> bool:
        """Whether a batch has begun to arrive. The core then waits for it, however long it is."""
        return False

    def end_within(self, seconds: float) -> bool:
        """Ask the stream to end by itself after about `seconds`, when the next audit is due.

        The core calls this before it iterates. Return True to promise that the iterator ends or
        raises at about that time. With False, the core closes the stream itself.
        """
        return False


class Connection(Keys, Publishing, Locks, MemberList, abc.ABC):
    """A connection to one endpoint, used by several threads at once.

    A subclass must implement `read` and `follow`, which are enough for watching. The other methods
    are optional, and overriding those of a `Capability` gives the backend that capability.
    """

    has_one_revision: ClassVar[bool] = False
    """Whether the result of `probe` is valid for every target, so that watches can share it."""
    proves_by_contents: ClassVar[bool] = False
    """Whether a target can differ from what its stream has delivered at the same revision.

    If so, the core does not take a revision as proof that a watch is current. It compares contents
    whenever the result of `probe` has changed, and treats each `audit` as a read of the present.
    """
    proof_batch: ClassVar[int] = 1
    """The most targets that `probe_many` and `confirm_many` get at once."""

    @abc.abstractmethod
    def read(self, target: Target) -> Batch:
        """Return the target's current state as a complete `Batch`, read from a quorum.

        If access is denied, raise `AccessDenied`. A denial must never look like an empty result.
        """

    @abc.abstractmethod
    def follow(self, target: Target, revision: int) -> Stream:
        """Return a stream of the changes after `revision`, as deltas or complete states.

        This must not block. Only iterating over the stream may.
        """

    def follow_from(self, target: Target, position: Position) -> Stream:
        """Like `follow`. Watches call this, so override it if a stream needs `position.context`."""
        return self.follow(target, position.revision)

    def follow_lock(self, target: Prefix, revision: int) -> Stream:
        """Like `follow`, for a lock's keys. To be quicker, it may miss a change now and then."""
        return self.follow(target, revision)

    def probe(self, target: Target) -> int:
        """Return a revision at or after the target's latest change, as a quorum reports it."""
        return self.read(target).revision

    def confirm(self, target: Target, position: Position) -> int | None:
        """Ask a quorum whether the target still has the contents of `position`.

        Return the current revision if it does, and None if it has changed.
        """
        batch = self.read(target)
        return batch.revision if position.holds(batch) else None

    def probe_many(self, targets: Sequence[Target]) -> list[int]:
        """Call `probe` for each target. Override it if one round trip can serve them all.

        After an error that may concern only one target, the core retries each half of the list.
        """
        return [self.probe(target) for target in targets]

    def confirm_many(self, held: Sequence[tuple[Target, Position]]) -> list[int | None]:
        return [self.confirm(target, position) for target, position in held]

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        """Return the complete state at `revision`, or the current one if there is no history.

        The core compares it with the watch's copy. Unless `values` is true, the entries of a batch
        at `revision` may have None for a value, and the core then compares only their versions.
        """
        return self.read(target)

    def ping(self) -> None:
        """Get any answer from a quorum, or raise. It is the heartbeat when there is no session."""
        self.probe(Service("discovery-ping"))

    def registry_id(self, timeout: float) -> str | frozenset[str] | None:
        """Return an id of this endpoint's registry, or None if it is unknown. No quorum is needed.

        The core uses it to avoid failing over to a different registry, and quotes it in errors. A
        registry without an id may return a set, such as of its servers' names. Two sets that
        overlap are taken for the same registry.
        """
        return None

    def version(self) -> tuple[str, str | None]:
        """Return the server's version, and a note for the operator (None if there is none)."""
        raise missing("version")

    def close(self) -> None:
        """Release everything, and make calls that are under way raise `Unavailable` at once."""

    # `Capability.TRANSACTIONS`

    def get(self, key: str) -> Entry | None:
        """Read one key and its version from a quorum, or return None. The default uses `read`."""
        return next((each for each in self.read(Prefix(key)).entries if each.key == key), None)

    def commit(
        self,
        values: Mapping[str, bytes | None],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> bool:
        """Write the `values` atomically, deleting keys whose value is None. Send it at most once.

        Return True if they were written. Write nothing and return False if a key in `versions` has
        another version (0 means missing), or if the lock that `lock` names has another holder.
        """
        raise missing("commit")

    # For operators

    def service_names(self) -> list[str]:
        """Return the names of all services that have a record. A denial must raise an error."""
        if type(self).all_listings is Connection.all_listings:
            raise missing("service_names")
        return list({name for name, _ in self.all_listings()})

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        """Yield each record of a service, or of all if None, even those that watchers leave out."""
        for each in self.service_names() if name is None else [name]:
            yield from (Inspection.of(each, entry) for entry in self.read(Service(each)).entries)
