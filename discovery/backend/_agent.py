"""Publishing where one endpoint holds each record."""

import abc
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._formats import Key, Record
from .._model import SessionExpired
from ._connection import Connection
from ._publishing import Listing


class Failing(NamedTuple):
    """A record whose check fails, and what the agent has under its key."""

    record: Record
    reason: str
    replacing: Listing | None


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
