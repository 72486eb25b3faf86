"""How a watch stays in step with the registry, and how it recovers.

    read --> follow <--> audit          The stream is interrupted for each periodic audit.
     ^         |           ^
     |         +-----------+  resume    The connection was lost. Back off, take the next
     |         |                        endpoint, check that history is still ours, follow on.
     +---------+              resync    History is gone, or the copy was found to be wrong.

A stream that is silent cannot be told from one that is dead, so this thread never judges its
own. The prover does (see _prover.py), and interrupts it with the reason.
"""

from typing import Generic

from ._backoff import Backoff, jitter
from ._clock import now
from ._endpoints import Endpoints, Link
from ._errors import Diverged, HistoryGone, Overloaded, Refused, Unavailable, as_discovery_error
from ._mirror import Mirror
from ._prover import Feed, Prover
from ._quota import Quota
from ._settings import Settings
from ._snapshot import V
from ._thread import StepThread
from .backend import Batch, Connection, Target

IDLE_REPLY_PAUSE = 0.05


class WatchLoop(Generic[V]):
    def __init__(
        self,
        target: Target,
        mirror: Mirror[V],
        settings: Settings,
        endpoints: Endpoints,
        prover: Prover,
    ) -> None:
        self._target = target
        self._mirror = mirror
        self._replica = mirror.replica
        self._settings = settings
        self._endpoints = endpoints
        self._prover = prover
        self._quota = Quota(target, mirror.replica, settings)
        self._backoff = Backoff(reset_after=settings.ttl)
        self._feed: Feed | None = None
        self._must_read = True
        self._values_in_doubt = False
        self._hurry = True
        self._audit_at = self._next_audit()
        self.thread = StepThread(f"watch {target}", self._attempt)

    def registry_answered(self) -> None:
        """End a backoff that only waits for the registry to come back."""
        if self._hurry:
            self.thread.wake()

    def stop(self) -> None:
        self.thread.stop()
        if feed := self._feed:
            feed.interrupt(None)

    def _attempt(self) -> float:
        """Watch through one connection until that fails. Return the seconds to back off."""
        try:
            with self._endpoints.use() as link:
                self._replica.endpoint = str(link.endpoint)
                self._watch(link)
        except Exception as exception:
            if self.thread.stopped:
                return 0.0
            error = as_discovery_error(exception)
            # A batch that is over a limit would be offered again for ever.
            self._must_read |= isinstance(error, HistoryGone | Refused)
            self._hurry = isinstance(error, Unavailable | HistoryGone)
            self._hurry &= not isinstance(error, Overloaded)
            self._mirror.fail(error)
        return self._backoff.failed(now())

    def _watch(self, link: Link) -> None:
        if self._must_read:
            self._resync(link.connection)
        else:
            self._audit(link.connection, values=False)
            self._replica.resumes += 1
            # A cluster that was rebuilt meanwhile may have the same keys at the same revisions.
            # Only the values show that, so the next periodic audit includes them.
            self._values_in_doubt = True
        self._backoff.succeeded(now())
        while self._follow(link):
            self._audit(link.connection, values=self._values_in_doubt)
            self._values_in_doubt = False
            self._audit_at = self._next_audit()

    def _resync(self, connection: Connection) -> None:
        """Replace the copy by a full read. Listeners get just the difference."""
        asked = now()
        batch = connection.read(self._target)
        if self._replica.position is not None:
            self._replica.resyncs += 1
            self._replica.repairs += isinstance(self._replica.error, Diverged)
        self._must_read = self._values_in_doubt = False
        self._commit(batch, read_at=asked)

    def _audit(self, connection: Connection, *, values: bool) -> None:
        """Compare the copy with the registry, and raise `Diverged` if they disagree."""
        position = self._replica.position
        assert position is not None
        revision, asked = position.revision, now()
        batch = connection.audit(self._target, revision, values=values)
        if batch.revision > revision:  # a registry without history can only offer the present
            self._commit(batch, read_at=asked)
        elif not self._replica.matches(batch):
            raise Diverged(
                f"the registry differs from what was seen at revision {revision}: an event was"
                " lost, or the cluster was wiped or restored. Reading it again."
            )
        elif batch.revision < revision:  # renumbered, but the same
            self._replica.confirm(position, batch.revision, asked)

    def _next_audit(self) -> float:
        """Early enough for a repair to be over within the interval."""
        return now() + jitter(0.9 * self._settings.audit_interval)

    def _follow(self, link: Link) -> bool:
        """Apply the stream's batches. Return True when an audit is due, False when closed."""
        assert self._replica.position is not None
        stream = link.connection.follow(self._target, self._replica.position.revision)
        feed = self._feed = Feed(self._target, self._mirror, link, stream, self._audit_at)
        try:
            with self._prover.proving(feed):
                if not self.thread.stopped:
                    for batch in stream:
                        if feed.interrupted or self.thread.stopped:
                            break
                        self._receive(link.connection, batch)
            if not feed.interrupted and not self.thread.stopped:
                raise Unavailable(f"{link.endpoint} ended the watch stream")
        except Unavailable:
            if not feed.interrupted:
                raise
        finally:
            feed.interrupt(None)  # a proof that is still under way no longer counts
        if feed.reason:
            if isinstance(feed.reason, Diverged):
                self._endpoints.move_on(link)
            raise feed.reason
        return not self.thread.stopped

    def _receive(self, connection: Connection, batch: Batch) -> None:
        position = self._replica.position
        assert position is not None
        if not batch.complete:
            self._commit(batch)
        elif batch.revision < position.revision or (position.size and not batch.entries):
            # A server that lags or is replaying its log says such things. Believe only a quorum.
            asked = now()
            self._commit(connection.read(self._target), read_at=asked)
        else:
            self._commit(batch)
        if batch.complete and batch.revision <= position.revision:
            self.thread.pause(IDLE_REPLY_PAUSE)  # never spin on a server that does not block

    def _commit(self, batch: Batch, read_at: float | None = None) -> None:
        self._quota.admit(batch)
        self._mirror.commit(batch, read_at)
