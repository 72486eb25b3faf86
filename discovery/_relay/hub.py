"""The relay's client for the workers that have the same `Terms`: their ttl and their limits."""

import math
import secrets
from collections.abc import Callable
from typing import Protocol

from .._connection import Heartbeat, IdentityGuard
from .._sharing import Hello, Identity, Problem, Reports, Subject, Terms, frame
from .._threads import CallbackPool, now
from .._watch import WatchManager
from .feed import Feed
from .peer import Peer

LINGER = 5.0  # how long a feed, a hub or the relay waits for a worker that is being replaced
GATHER = 0.02  # seconds to wait before a report, so that a batch of proofs makes one message


class Upstream(Protocol):
    """The working parts of an ordinary client, which goes to the registry directly."""

    watches: WatchManager
    heartbeat: Heartbeat
    identity: IdentityGuard

    def close(self, *, deregister: bool) -> None: ...


class Hub:
    """Runs the watches of the workers that have the same `Terms`, and reports on them.

    Only the server's thread calls its methods, except that the feeds' threads ask for reports.
    """

    def __init__(
        self, terms: Terms, upstream: Upstream, pool: CallbackPool, wake: Callable[[], None]
    ) -> None:
        self.token = secrets.randbits(63)
        self.workers: dict[Peer, int] = {}
        """Each worker's connection, and its process id."""
        self.feeds: dict[Subject, Feed] = {}
        self.report_at = math.inf
        self._terms = terms
        self._upstream = upstream
        self._period = upstream.watches.settings.period
        self._pool = pool
        self._wake = wake
        self._reported_at = -math.inf
        self._used_at = now()

    def suits(self, hello: Hello) -> bool:
        """Whether the worker has this hub's terms, and has not been following another registry."""
        return hello.terms == self._terms and self._upstream.identity.fits(hello.identity.registry)

    def join(self, peer: Peer, hello: Hello) -> None:
        """Add a worker. Raises `Unavailable` if the relay cannot start a thread."""
        if not self._upstream.identity.registry:
            self._upstream.identity.adopt(hello.identity.registry, hello.identity.endpoints)
        self._upstream.heartbeat.start()
        self.workers[peer] = hello.pid
        self._want_report(urgent=True)

    def remove(self, peer: Peer) -> None:
        del self.workers[peer]

    def feed(self, subject: Subject) -> Feed:
        if subject not in self.feeds:
            watches = self._upstream.watches
            self.feeds[subject] = Feed(subject, watches, self._pool, self._want_report)
        return self.feeds[subject]

    def report(self) -> None:
        """Tell each worker that is listening how all watches are doing."""
        # The next one is due even if there is no news, so that silence means a frozen relay.
        self._reported_at, self.report_at = now(), now() + 1.25 * self._period
        moment = now()
        session = self._upstream.heartbeat.status()
        message = Reports(
            answered_at=moment - session.age,
            problem=Problem.of(self._upstream.heartbeat.error),
            identity=Identity.of(self._upstream.identity),
            watches=[feed.report() for feed in self.feeds.values()],
        )
        data = frame(message)
        for peer in self.workers:
            if peer.is_idle:
                peer.send([data])

    def tidy(self) -> bool:
        """Close the feeds that have been unused for a while. Return whether the hub has too."""
        for subject, feed in list(self.feeds.items()):
            if feed.unused_since is not None and now() - feed.unused_since > LINGER:
                self.feeds.pop(subject).close()
        if self.workers:
            self._used_at = now()
        return not self.feeds and now() - self._used_at > LINGER

    def close(self) -> None:
        """Close the hub's client, which may wait for the registry for up to a second."""
        self._upstream.close(deregister=False)

    def _want_report(self, urgent: bool) -> None:
        when = max(now() + GATHER, self._reported_at + (0.0 if urgent else self._period / 4))
        if when < self.report_at:
            self.report_at = when
            self._wake()
