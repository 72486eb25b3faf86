"""Registration where one endpoint holds each record, as a Consul agent does."""

import abc
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._formats import Key, Record
from .._model import SessionExpired
from ._connection import Connection
from ._publishing import Listing


class Failing(NamedTuple):
    """A record whose check fails, the reason, and what the agent currently lists under its key."""

    record: Record
    reason: str
    replacing: Listing | None


class AgentConnection(Connection):
    """A connection to a registry like Consul, where one endpoint, the agent, holds each record.

    Records are kept alive by heartbeats instead of a session. `listings` returns only what the
    agent holds, while `catalog` returns what other clients see.
    """

    @abc.abstractmethod
    def heartbeat(self, record: Record) -> None:
        """Keep a record alive for another `ttl`. Raises `SessionExpired` if it is gone."""

    @abc.abstractmethod
    def catalog(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """Return this agent's records for `keys` as other clients see them, read from a quorum.

        If watchers prefer another agent's newer record with the same key, return that record.
        """

    @abc.abstractmethod
    def evict(self, record: Record) -> None:
        """Remove from the catalog each copy on another agent for which `record.covers(copy)`."""

    def report_failing(self, failing: Sequence[Failing]) -> None:
        """Hide failing records from watchers, by default by withdrawing them. Called each round."""
        self.withdraw_many({each.record.key: each.replacing for each in failing if each.replacing})

    def heartbeat_many(self, records: Sequence[Record]) -> list[bool]:
        """Call `heartbeat` for each record, and return for each whether it still existed."""
        known = []
        for record in records:
            try:
                self.heartbeat(record)
                known.append(True)
            except SessionExpired:
                known.append(False)
        return known

    def evict_many(self, records: Sequence[Record], *, everywhere: bool) -> None:
        """Do what `evict` does, for any number of records.

        With `everywhere`, the records have just been withdrawn. Remove instead the copies that the
        same registration wrote, on any node. They would expire anyway, so the default skips this.
        """
        if not everywhere:
            for record in records:
                self.evict(record)
