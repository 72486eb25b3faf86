"""The requests by which the core watches a registry."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from .._formats import Inspection, Malformed, as_offered
from .._model import Batch, Entry, Prefix, Refused, Service, Target
from ._capabilities import Keys, MemberList, missing
from ._locks import Holder, Locks
from ._publishing import Publishing


class Position(NamedTuple):
    """What a watch holds."""

    revision: int
    """The watch's cursor: it has every change up to this revision."""
    snapshot: Mapping[str, Any]
    size: int
    """The number of keys, malformed ones included."""
    context: Any = None
    """That of the last batch."""

    def holds(self, batch: Batch) -> bool:
        """Whether a complete batch has the snapshot's contents."""
        offered = ((key, as_offered(value)) for key, value, _ in batch.entries)
        values = {key: value for key, value in offered if not isinstance(value, Malformed)}
        return values == dict(self.snapshot)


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


class Connection(Keys, Publishing, Locks, MemberList, abc.ABC):
    """A connection to one endpoint, used by several threads at once.

    Its own methods are for watching, and only `read` and `follow` must be written. Each of its base
    classes is a capability.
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

    @abc.abstractmethod
    def read(self, target: Target) -> Batch:
        """The complete state, as a quorum has it now. Denied must never look like empty."""

    @abc.abstractmethod
    def follow(self, target: Target, revision: int) -> Stream:
        """What happens after `revision`, as deltas or as complete states. Does not block."""

    def follow_from(self, target: Target, position: Position) -> Stream:
        """A watch calls this, so write it if a stream needs the position's `context`."""
        return self.follow(target, position.revision)

    def follow_lock(self, target: Prefix, revision: int) -> Stream:
        """As `follow`. It may miss a change now and then, if that makes it quicker."""
        return self.follow(target, revision)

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

    def close(self) -> None:
        """Release everything, and make calls that are under way raise `Unavailable` at once."""

    # `Capability.TRANSACTIONS`

    def get(self, key: str) -> Entry | None:
        """One key with its version, from a quorum. The default will do for `Capability.KEYS`."""
        return next((each for each in self.read(Prefix(key)).entries if each.key == key), None)

    def commit(
        self,
        values: Mapping[str, bytes | None],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> bool:
        """Write and delete (None) the keys in one step, which is sent at most once.

        Return False, and write nothing, unless each key in `versions` still has that version, with
        0 for a missing one, and the lock of that name still has that holder.
        """
        raise missing("commit")

    # For operators

    def service_names(self) -> list[str]:
        """The names of all services that have a record. Denied must never look like empty."""
        if type(self).all_listings is Connection.all_listings:
            raise missing("service_names")
        return list({name for name, _ in self.all_listings()})

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        """Each record of one service, or of all, including those that watchers leave out."""
        for each in self.service_names() if name is None else [name]:
            yield from (Inspection.of(each, entry) for entry in self.read(Service(each)).entries)
