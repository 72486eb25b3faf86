"""Keeping instances' records in a registry."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import attrs

from .._formats import Drain, Key, Record
from ._capabilities import missing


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


class Publishing:
    """`Capability.REGISTRATION`."""

    write_batch: ClassVar[int] = 1
    """The most records that `publish_many` and its kin get at once."""

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """What is registered under those of the (name, id) pairs that exist."""
        raise missing("listings")

    def all_listings(self) -> dict[Key, Listing]:
        """Everything that is registered, so that a registrar can find its owner's records."""
        raise missing("all_listings")

    def attached(self, session: str) -> Collection[Key]:
        """The records that the session keeps alive. The core removes those that nobody wants."""
        return ()

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        """Write a record that lasts as long as the session. Raises `SessionExpired`.

        Return False, and write nothing, if what is there is no longer `replacing`.
        """
        raise missing("publish")

    def withdraw(self, key: Key, listing: Listing) -> None:
        """Remove the record, unless it has been replaced since `listing` was read."""
        raise missing("withdraw")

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
