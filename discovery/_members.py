"""Watches the registry's own servers by polling, since neither etcd nor Consul streams them."""

from collections.abc import Callable

import attrs

from ._config import Settings
from ._connection import Failover
from ._model import (
    AccessDenied,
    DiscoveryError,
    Member,
    Overloaded,
    Refused,
    Roster,
    Unavailable,
    as_discovery_error,
)
from ._threads import now
from ._watch import Changed, Connected, Failed, Source, Store
from .backend import Batch, Entry

__all__ = ["MemberSource"]


class MemberSource(Source):
    """Polls the list of members. Each answer from a quorum also proves that the list is current.

    An endpoint that knows no leader may merely be cut off, so it is believed only when every
    endpoint in turn has found no quorum. Then the snapshot says "no leader", and goes STALE.
    """

    def __init__(self, store: Store[Member], settings: Settings, failover: Failover) -> None:
        """`failover` must not be shared, or the short timeouts here would move other watches."""
        self._store = store
        self._interval = min(0.5, settings.period)
        # The timeout is short, to get past a frozen endpoint. It grows while all endpoints fail.
        self._longest = settings.timeout
        self._timeout = self._shortest = min(0.5, self._longest)
        self._failover = failover
        self._failures = 0
        self._leaderless: Roster | None = None

    def follow(self, is_over: Callable[[], bool]) -> float:
        asked = now()
        try:
            with self._failover.use(self._timeout) as link:
                self._store.apply(Connected(str(link.endpoint)))
                roster = link.connection.members(self._timeout)
                if roster.revision is None:
                    self._leaderless = roster
                    raise Unavailable(f"{link.endpoint} knows no leader: there is no quorum")
        except Exception as error:
            if is_over():
                return 0.0
            if isinstance(error, AccessDenied | Refused | Overloaded):
                raise
            return self._interval if self._failed_everywhere(as_discovery_error(error)) else 0.0
        self._failures, self._leaderless = 0, None
        self._timeout = max(self._shortest, self._timeout * 0.9)
        self._store.apply(Changed(_batch(roster.revision, list(roster.members)), asked))
        return max(0.0, asked + self._interval - now())

    def interrupt(self) -> None:
        """Do nothing, since each poll returns soon anyway."""

    def step_aside(self) -> None:
        self._failover.hang_up()

    def close(self) -> None:
        self._failover.close()

    def _failed_everywhere(self, error: DiscoveryError) -> bool:
        self._failures += 1
        if self._failures % len(self._failover):
            return False
        roster, self._leaderless = self._leaderless, None
        self._store.apply(Failed(Unavailable("the cluster has no leader") if roster else error))
        if roster:
            self._store.apply(Changed(self._without_leader(roster)))
        else:
            self._timeout = min(self._longest, self._timeout * 2)
        return True

    def _without_leader(self, roster: Roster) -> Batch:
        """Keep the membership that the last quorum gave, since this endpoint's may be older."""
        held = self._store.snapshot
        if held is None:
            return _batch(0, list(roster.members))
        health = {member.id: member.healthy for member in roster.members}
        members = [
            attrs.evolve(m, is_leader=False, healthy=health.get(m.id)) for m in held.values()
        ]
        return _batch(held.revision, members)


def _batch(revision: int, members: list[Member]) -> Batch:
    return Batch(revision, [Entry(member.id, member) for member in members], complete=True)
