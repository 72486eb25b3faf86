"""How the watch on members stays in step. Neither registry has a stream for them."""

import attrs

from ._backoff import Backoff
from ._clock import now
from ._endpoints import Endpoints
from ._errors import (
    AccessDenied,
    DiscoveryError,
    Overloaded,
    Refused,
    Unavailable,
    as_discovery_error,
)
from ._member import Member, Roster
from ._mirror import Mirror
from ._thread import StepThread
from .backend import Backend, Batch, Entry


class PollLoop:
    """Each answer from a quorum is its own proof.

    An endpoint that knows no leader may merely be cut off, so it is believed only when a whole
    lap of the endpoints has found no quorum. Then the snapshot says "no leader", and goes STALE.
    """

    def __init__(self, mirror: Mirror[Member], backend: Backend) -> None:
        ttl = backend.settings.ttl
        self._replica = mirror.replica
        self._commit = mirror.commit
        self._interval = min(0.5, ttl / 4)
        # Short, to get past a frozen endpoint. It grows while no endpoint is quick enough.
        self._longest = backend.settings.timeout
        self._timeout = self._shortest = min(0.5, self._longest)
        self._endpoints = Endpoints(backend)  # its own, so that its haste moves no other watch
        self._backoff = Backoff(reset_after=ttl)
        self._failures = 0
        self._leaderless: Roster | None = None
        self.thread = StepThread("watch members", self._poll)

    def registry_answered(self) -> None:
        """Polling needs no waking."""

    def stop(self) -> None:
        self.thread.stop()
        self._endpoints.close()

    def _poll(self) -> float:
        asked = now()
        try:
            with self._endpoints.use() as link:
                self._replica.endpoint = str(link.endpoint)
                roster = link.connection.members(self._timeout)
                if roster.revision is None:
                    self._leaderless = roster
                    raise Unavailable(f"{link.endpoint} knows no leader: there is no quorum")
        except Exception as exception:
            if self.thread.stopped:
                return 0.0
            error = as_discovery_error(exception)
            if isinstance(error, AccessDenied | Refused | Overloaded):
                self._replica.fail(error)
                return self._backoff.failed(now())
            if self._failed_everywhere(error):
                return self._interval
            return 0.0
        self._failures, self._leaderless = 0, None
        self._timeout = max(self._shortest, self._timeout * 0.9)
        self._backoff.succeeded(now())
        self._commit(_batch(roster.revision, list(roster.members)), asked)
        return max(0.0, asked + self._interval - now())

    def _failed_everywhere(self, error: DiscoveryError) -> bool:
        self._failures += 1
        if self._failures % len(self._endpoints):
            return False
        roster, self._leaderless = self._leaderless, None
        self._replica.fail(Unavailable("the cluster has no leader") if roster else error)
        if roster:
            self._commit(self._without_leader(roster))
        else:
            self._timeout = min(self._longest, self._timeout * 2)
        return True

    def _without_leader(self, roster: Roster) -> Batch:
        """Who is a member stays as the last quorum had it: this endpoint's list may be older."""
        held = self._replica.snapshot
        if held is None:
            return _batch(0, list(roster.members))
        health = {member.id: member.healthy for member in roster.members}
        members = [
            attrs.evolve(m, is_leader=False, healthy=health.get(m.id)) for m in held.values()
        ]
        return _batch(held.revision, members)


def _batch(revision: int, members: list[Member]) -> Batch:
    return Batch(revision, [Entry(member.id, member) for member in members], complete=True)
