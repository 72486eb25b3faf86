"""What a process wants the registry to say about one instance, and what to do about it."""

import enum
import math

import attrs

from ._errors import DiscoveryError
from ._gate import Gate
from ._instance import Instance
from ._records import Key, Record, covers
from ._status import RegistrationState, RegistrationStatus
from ._url import Endpoint
from .backend import Listing


class Action(enum.Enum):
    WITHDRAW = enum.auto()
    KEEP = enum.auto()
    PUBLISH = enum.auto()
    STAND_BY = enum.auto()
    NOTHING = enum.auto()


@attrs.define(eq=False)
class Claim:
    key: Key
    incarnation: int
    owner: str | None
    instance: Instance | None
    """None once closed."""
    gate: Gate | None = None
    declared: bool = True
    """False for a record that is only kept alive for its owner's probation."""
    inherited: bool = False
    """Whether a predecessor left it healthy, which counts until its check has a verdict."""
    released: bool = False
    """Handed over: to be neither renewed nor withdrawn."""
    dirty: bool = True
    """Whether it needs attention before the next round."""
    homes: set[Endpoint] = attrs.Factory(set)
    """The endpoints that it may have been written to."""
    nudge_at: float | None = None
    """Set while its agent has it and the catalog does not."""
    confirmed: Record | None = None
    confirmed_at: float = -math.inf
    superseded: bool = False
    error: DiscoveryError | None = None

    def __str__(self) -> str:
        return f"{self.key[1]!r} of service {self.key[0]!r}"

    @property
    def healthy(self) -> bool | None:
        verdict = self.gate.thresholds.healthy if self.gate else True
        return True if verdict is None and self.inherited else verdict

    @property
    def wanted(self) -> Record | None:
        """The record that should be in the registry now."""
        instance = self.instance
        if instance is None or not self.healthy:
            return None
        return Record(instance, self.incarnation, self.owner)

    def owns(self, listing: Listing | None) -> bool:
        return covers(self.incarnation, self.owner, listing.record if listing else None)

    def close(self) -> None:
        self.instance = self.error = None
        if self.gate:
            self.gate.stopped = True

    def status(self, now: float, ttl: float) -> RegistrationStatus:
        wanted, error, gate = self.wanted, self.error, self.gate
        if self.instance is None or self.released:
            state = RegistrationState.CLOSED
        elif wanted is None:
            state = (
                RegistrationState.PENDING if self.healthy is None else RegistrationState.UNHEALTHY
            )
            if gate:
                error = DiscoveryError(
                    f"its check fails: {gate.failure}" if gate.failure else "its check is under way"
                )
        elif now - self.confirmed_at >= ttl or self.confirmed != wanted:
            state = RegistrationState.PENDING
        elif self.superseded:
            state = RegistrationState.SUPERSEDED
        else:
            state = RegistrationState.VISIBLE
        return RegistrationStatus(state=state, last_error=error)


def decide(
    claim: Claim, wanted: Record | None, listing: Listing | None, session: str | None
) -> Action:
    """Compare what is wanted with what is listed. Nothing that is right is written again."""
    if wanted is None:
        undecided = claim.instance is not None and claim.healthy is None
        return Action.WITHDRAW if claim.owns(listing) and not undecided else Action.NOTHING
    if listing is None or listing.record is None or not listing.alive:
        return Action.PUBLISH
    if listing.record.incarnation > wanted.incarnation:
        return Action.STAND_BY
    return Action.KEEP if (listing.record, listing.session) == (wanted, session) else Action.PUBLISH
