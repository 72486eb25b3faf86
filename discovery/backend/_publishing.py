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
    """None if something other than this library wrote the entry."""
    alive: bool
    """Whether a session or a heartbeat is keeping the record alive."""
    session: str | None = None
    version: int = 0
    partial: bool = False
    """Whether the record was only partly written. If it has no drain, that may be the reason."""


class Publishing:
    """The methods of `Capability.REGISTRATION`."""

    write_batch: ClassVar[int] = 1
    """The most records that `publish_many` and the other batch methods get at once."""

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """Return what is registered under each (name, id) pair, leaving out those with nothing."""
        raise missing("listings")

    def all_listings(self) -> dict[Key, Listing]:
        """Return all that is registered, so that a registrar can find its owner's records."""
        raise missing("all_listings")

    def attached(self, session: str) -> Collection[Key]:
        """Return the keys of the session's records, so that the core can remove unwanted ones."""
        return ()

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        """Write a record that lasts as long as the session, and return True.

        If the registry no longer holds `replacing` under the record's key (None means nothing),
        write nothing and return False. Raise `SessionExpired` if the session is gone.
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
        """Set an operator's drain on another process's record, or remove the drain if it is None.

        This may do nothing if the record has changed, so the caller reads it again afterwards.
        """
        assert listing.record
        record = attrs.evolve(listing.record, drain=drain, acknowledged=False)
        self.publish(record, listing.session, listing)
