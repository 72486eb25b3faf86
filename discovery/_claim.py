"""What a process wants the registry to say about one instance, and what to do about it."""

import enum
import math

import attrs

from ._errors import DiscoveryError
from ._instance import Instance
from ._records import Key, Record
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
    instance: Instance | None
    """None once closed."""
    dirty: bool = True
    """Whether it needs attention before the next round."""
    homes: set[Endpoint] = attrs.Factory(set)
    """The endpoints that it may have been written to."""
    confirmed: Record | None = None
    confirmed_at: float = -math.inf
    superseded: bool = False
    error: DiscoveryError | None = None

    @property
    def wanted(self) -> Record | None:
        """The record that should be in the registry now."""
        instance = self.instance
        return Record(instance, self.incarnation) if instance else None

    def owns(self, listing: Listing | None) -> bool:
        record = listing.record if listing else None
        return record is not None and record.incarnation == self.incarnation

    def status(self, now: float, ttl: float) -> RegistrationStatus:
        wanted = self.wanted
        if wanted is None:
            state = RegistrationState.CLOSED
        elif now - self.confirmed_at >= ttl or self.confirmed != wanted:
            state = RegistrationState.PENDING
        elif self.superseded:
            state = RegistrationState.SUPERSEDED
        else:
            state = RegistrationState.VISIBLE
        return RegistrationStatus(state=state, last_error=self.error)


def decide(
    claim: Claim, wanted: Record | None, listing: Listing | None, session: str | None
) -> Action:
    """Compare what is wanted with what is listed. Nothing that is right is written again."""
    if wanted is None:
        return Action.WITHDRAW if claim.owns(listing) else Action.NOTHING
    if listing is None or listing.record is None or not listing.alive:
        return Action.PUBLISH
    if listing.record.incarnation > wanted.incarnation:
        return Action.STAND_BY
    return Action.KEEP if (listing.record, listing.session) == (wanted, session) else Action.PUBLISH
