"""The watch on members. It polls, because neither etcd nor Consul has a stream for them."""

import attrs

from .._connection import Failover
from .._model import (
    AccessDenied,
    DiscoveryError,
    Member,
    Overloaded,
    Refused,
    Roster,
    Settings,
    Unavailable,
    as_discovery_error,
)
from .._threads import Backoff, StepThread, now
from ..backend import Batch, Entry
from .relay import RelayedWatch
from .store import Store


class MembersLoop:
    """Each answer from a quorum is its own proof.

    An endpoint that knows no leader may merely be cut off, so it is believed only when every
    endpoint in turn has found no quorum. Then the snapshot says "no leader", and goes STALE.
    """

    def __init__(
        self,
        store: Store[Member],
        settings: Settings,
        failover: Failover,
        relayed: RelayedWatch | None,
    ) -> None:
        """The failover must be its own, so that its short timeouts move no other watch."""
        ttl = settings.ttl
        self._store = store
        self._interval = min(0.5, ttl / 4)
        # The timeout is short, to get past a frozen endpoint. It grows while all are too slow.
        self._longest = settings.timeout
        self._timeout = self._shortest = min(0.5, self._longest)
        self._failover = failover
        self._relayed = relayed
        self._backoff = Backoff(reset_after=ttl)
        self._failures = 0
        self._leaderless: Roster | None = None
        self.thread = StepThread("watch members", self._poll)

    def registry_answered(self) -> None:
        """Polling needs no waking."""

    def relay_returned(self) -> None:
        self.thread.wake()

    def stop(self) -> None:
        self.thread.stop()
        if self._relayed:
            self._relayed.close()
        self._failover.close()

    def _poll(self) -> float:
        if self._relayed:
            if self._relayed.is_available:
                self._failover.hang_up()
            if self._relayed.follow():
                return 0.0
        asked = now()
        try:
            with self._failover.use(self._timeout) as link:
                self._store.note_endpoint(link.endpoint)
                roster = link.connection.members(self._timeout)
                if roster.revision is None:
                    self._leaderless = roster
                    raise Unavailable(f"{link.endpoint} knows no leader: there is no quorum")
        except Exception as exception:
            if self.thread.stopped:
                return 0.0
            error = as_discovery_error(exception)
            if isinstance(error, AccessDenied | Refused | Overloaded):
                self._store.fail(error)
                return self._backoff.failed(now())
            if self._failed_everywhere(error):
                return self._interval
            return 0.0
        self._failures, self._leaderless = 0, None
        self._timeout = max(self._shortest, self._timeout * 0.9)
        self._backoff.succeeded(now())
        self._store.commit(_batch(roster.revision, list(roster.members)), asked)
        return max(0.0, asked + self._interval - now())

    def _failed_everywhere(self, error: DiscoveryError) -> bool:
        self._failures += 1
        if self._failures % len(self._failover):
            return False
        roster, self._leaderless = self._leaderless, None
        self._store.fail(Unavailable("the cluster has no leader") if roster else error)
        if roster:
            self._store.commit(self._without_leader(roster))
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
