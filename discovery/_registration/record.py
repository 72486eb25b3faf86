"""What a process wants the registry to hold for one instance, and what to do about it."""

import enum
from collections.abc import Iterable, MutableMapping
from typing import NamedTuple

import attrs

from .._config import Endpoint
from .._formats import Drain, Key, Record, covers
from .._model import Closed, DiscoveryError, Instance, RegistrationState, RegistrationStatus
from ..backend import Failing, Listing
from .check_runner import CheckRunner


class Stage(enum.Enum):
    """A record's life: ON_PROBATION -> DECLARED -> CLOSED or HANDED_OVER. It may skip a stage."""

    ON_PROBATION = enum.auto()
    """Left by the owner's previous process, and kept alive for a while in case it is declared."""
    DECLARED = enum.auto()
    CLOSED = enum.auto()
    """It is to be withdrawn, and then forgotten."""
    HANDED_OVER = enum.auto()
    """It is left to the next process, and neither renewed nor withdrawn."""


class Confirmation(NamedTuple):
    """At the time `at` the registry had this record, or had a newer process's in its place."""

    record: Record
    state: RegistrationState
    at: float


@attrs.define(eq=False)
class DesiredRecord:
    """One record that this process wants listed or removed. Only `DesiredState` changes it."""

    key: Key
    incarnation: int
    owner: str | None
    instance: Instance | None
    """None once it is closed or handed over."""
    stage: Stage
    check: CheckRunner | None = None
    shared_drains: MutableMapping[str, Drain] | None = None
    """The drains by service name, shared by all the processes that register one server."""
    inherited: bool = False
    """Whether the previous process left it healthy, which counts until its check has a verdict."""
    dirty: bool = True
    """Whether it should be reconciled before the next periodic round."""
    written_to: frozenset[Endpoint] = frozenset()
    """The endpoints that may hold a copy."""
    written: Record | None = None
    """The record that was last sent to any endpoint. None once all copies are known to be gone."""
    was_listed: bool = False
    """Whether the registry has been asked about its key."""
    confirmed: Confirmation | None = None
    error: DiscoveryError | None = None
    _drain: Drain | None = None

    def __str__(self) -> str:
        return f"{self.key[1]!r} of service {self.key[0]!r}"

    @property
    def drain(self) -> Drain | None:
        """The operator's drain as last seen in the registry. It is written with the record."""
        return self._drain if self.shared_drains is None else self.shared_drains.get(self.key[0])

    @drain.setter
    def drain(self, drain: Drain | None) -> None:
        if self.shared_drains is None:
            self._drain = drain
        elif drain is None:
            self.shared_drains.pop(self.key[0], None)
        elif drain != self.drain:
            self.shared_drains[self.key[0]] = drain

    def note_drain(self, listing: Listing | None) -> None:
        """Update `drain` from the listing, if that has a drain or undrain meant for this record."""
        if listing is None:
            return
        found, meant = listing.record, self.owns(listing)
        if found and found.acknowledged and found.incarnation == self.incarnation:
            return  # this process wrote that itself, and it may come from a backup or an old agent
        if found and self.shared_drains is not None and not meant:
            # Another process of this server wrote the record. Any drain or undrain that it has
            # acknowledged is in `shared_drains` already, or soon will be.
            meant = found.acknowledged is False
            if found.incarnation > self.incarnation or not (meant or found.drain):
                return
        # An operator's drain ends with the registration that it was meant for. The registry's own
        # maintenance mode, which has no `by`, passes on to the next registration.
        if found and found.drain and (meant or not found.drain.by):
            self.drain = found.drain
        elif not listing.partial and (before := self.drain) and (meant or not before.by):
            self.drain = None

    @property
    def healthy(self) -> bool | None:
        """Whether the record's check passes, or None while the check has no verdict."""
        verdict = self.check.healthy if self.check else True
        return True if verdict is None and self.inherited else verdict

    @property
    def wanted(self) -> Record | None:
        """The record that should be in the registry now."""
        return self.as_record() if self.healthy else None

    def as_record(self) -> Record | None:
        if (instance := self.instance) is None:
            return None
        return Record(instance, self.incarnation, self.owner, drain=self.drain, acknowledged=True)

    def closed_error(self) -> Closed:
        return Closed(f"the registration of {self} is closed: register it again")

    def owns(self, listing: Listing | None) -> bool:
        return covers(self.incarnation, self.owner, listing.record if listing else None)

    def status(self, now: float, ttl: float) -> RegistrationStatus:
        wanted, error, check = self.wanted, self.error, self.check
        if self.instance is None:
            state = RegistrationState.CLOSED
        elif wanted is None:
            state = (
                RegistrationState.PENDING if self.healthy is None else RegistrationState.UNHEALTHY
            )
            if check:
                failure = check.failure
                error = DiscoveryError(
                    f"its check fails: {failure}" if failure else "its check is under way"
                )
        elif (seen := self.confirmed) and seen.record == wanted and now - seen.at < ttl:
            state = seen.state
        else:
            state = RegistrationState.PENDING
        return RegistrationStatus(state=state, last_error=error)


def outranking(incarnation: int, found: Iterable[Record | None], wall_clock: int) -> int:
    """Return the incarnation for a process that finds these records at its first contact.

    An incarnation is the wall-clock time of a registration, and the highest wins. One in the future
    cannot be a later process's: the clock has stepped back since, so the result goes above it.
    """
    future = [each.incarnation + 1 for each in found if each and each.incarnation > wall_clock]
    return max([incarnation, *future])


class Action(enum.Enum):
    WITHDRAW = enum.auto()
    KEEP = enum.auto()
    PUBLISH = enum.auto()
    STAND_BY = enum.auto()
    """A newer process holds the record."""
    REPORT = enum.auto()
    """Show the record as failing, which a registry with agents can do."""
    NOTHING = enum.auto()


@attrs.frozen
class Step:
    """What one round of the reconciler does for one record."""

    action: Action
    record: DesiredRecord
    wanted: Record | None
    listing: Listing | None
    failing: Failing | None = None

    def needs_report(self) -> bool:
        return self.action is Action.REPORT

    def needs_withdrawal(self) -> bool:
        return self.action is Action.WITHDRAW

    def needs_heartbeat(self) -> bool:
        """Whether to renew the record. One that is about to be rewritten might expire first."""
        alive = self.listing is not None and self.listing.alive
        return alive and self.action in (Action.KEEP, Action.PUBLISH)

    def needs_write(self) -> bool:
        return self.action is Action.PUBLISH


def plan(
    record: DesiredRecord, listing: Listing | None, session: str | None, *, report: bool
) -> Step:
    """Return the step that makes the listing match the record. Nothing correct is rewritten.

    With `report`, a record whose check fails is shown as failing instead of being withdrawn.
    """
    wanted = record.wanted
    if wanted is None and report and (failing := _failing(record, listing)):
        return Step(Action.REPORT, record, None, listing, failing)
    if wanted is None:
        undecided = record.instance is not None and record.healthy is None
        action = Action.WITHDRAW if record.owns(listing) and not undecided else Action.NOTHING
    elif listing is None or listing.record is None or not listing.alive:
        action = Action.PUBLISH
    elif listing.record.incarnation > wanted.incarnation:
        action = Action.STAND_BY
    elif listing.session == session and _is_up_to_date(listing.record, wanted):
        action = Action.KEEP
    else:
        action = Action.PUBLISH
    return Step(action, record, wanted, listing)


def _is_up_to_date(listed: Record, wanted: Record) -> bool:
    """Compare two records, including `drain` and `acknowledged`, which `==` ignores."""
    return listed == wanted and listed.drain == wanted.drain and listed.acknowledged is not False


def _failing(record: DesiredRecord, listing: Listing | None) -> Failing | None:
    """Return the failure to report, unless it would replace another's live or newer record."""
    declared, check = record.as_record(), record.check
    if declared is None or check is None or record.healthy is not False:
        return None
    if listing and not record.owns(listing):
        other = listing.record
        if listing.alive or other is None or other.incarnation > record.incarnation:
            return None
    return Failing(declared, check.failure or "it fails", listing)
