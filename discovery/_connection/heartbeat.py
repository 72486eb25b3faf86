"""The client's one session, and the thread that renews it."""

import contextlib
import logging
import math
from collections.abc import Callable

from .._model import (
    AccessDenied,
    DiscoveryError,
    Refused,
    SessionExpired,
    SessionStatus,
    State,
    as_discovery_error,
    overdue,
    state_of,
)
from .._threads import (
    MAX_DELAY,
    CallbackPool,
    Condition,
    Scheduler,
    StateNotifier,
    StepThread,
    jitter,
    now,
)
from ..backend import Backend, Capability, Connection
from .failover import Failover

log = logging.getLogger("discovery")


class Heartbeat:
    """Renews the session, or pings without one, at a steady rate, also during an outage.

    This one cheap request finds out when the registry is back, and calls `on_answer`. Everything
    else can therefore back off for long and still recover within `ttl`.

    In a client that only watches through a relay it *stands by*, and reports the relay's heartbeat
    instead of sending its own.
    """

    def __init__(
        self,
        backend: Backend,
        failover: Failover,
        scheduler: Scheduler,
        pool: CallbackPool,
        on_answer: Callable[[], None],
    ) -> None:
        self.session: str | None = None
        self.error: DiscoveryError | None = None
        self._backend = backend
        self._settings = settings = backend.settings
        self._failover = failover
        self._scheduler = scheduler
        self._on_answer = on_answer
        self._answered_at = -math.inf
        self._expirations = 0
        self._failures = 0
        self._abandoned = False
        self._refusal: DiscoveryError | None = None
        self._ask_again_at = -math.inf
        self._relay: StepThread | None = None
        self._relayed = self._session_required = False
        self.thread = StepThread("session", self._step, self._end_session)
        self.notifier = StateNotifier(
            "the session", self.status, settings.ttl, scheduler, pool, Condition()
        )

    def start(self) -> None:
        """Start the thread. Raise `Unavailable` only if not even the scheduler gets a thread."""
        self._scheduler.thread.start()
        if shortage := self._scheduler.launch(self.thread):
            self.error = shortage
        if self._relay and self._stands_by and (shortage := self._scheduler.launch(self._relay)):
            self.error = shortage

    def require_session(self) -> None:
        """Start, and keep a session of this process's own even if there is a relay."""
        stood_by, self._session_required = self._stands_by, True
        self.start()
        if stood_by:
            self.thread.wake()

    def expect_relay(self, thread: StepThread) -> None:
        """Stand by from the start. The relay link's `thread` will call `relayed` or `go_direct`."""
        self._relay, self._relayed = thread, True

    def relayed(self, answered_at: float, error: DiscoveryError | None) -> None:
        """Note how the relay's heartbeat is doing."""
        was_direct, self._relayed = not self._relayed, True
        if self._stands_by:
            self._answered_at, self.error = max(answered_at, self._answered_at), error
            self.notifier.check()
            if was_direct:
                self.thread.wake()

    def go_direct(self) -> None:
        if self._relayed:
            self._relayed = False
            self.thread.wake()

    def status(self) -> SessionStatus:
        # Consul keeps a session for up to twice its TTL, so the client judges by its own clock.
        age = now() - self._answered_at
        state = state_of(age, self._settings.ttl, known=age < math.inf, closed=self.thread.stopped)
        return SessionStatus(
            state=state,
            age=age,
            last_error=self.error or (overdue("heartbeat", age) if state is State.STALE else None),
            id=self.session,
            expirations=self._expirations,
        )

    def holds(self, session: str) -> bool:
        """Whether this session is still the one that is being renewed."""
        return not self._abandoned and self.session == session

    def abandon_session(self) -> None:
        """Let the session and its records expire. The next heartbeat opens another session."""
        self._abandoned = True
        self.thread.wake()

    def backdate(self, seconds: float) -> None:
        """For tests: make the last answer this much older."""
        self._answered_at -= seconds
        self.notifier.check()

    @property
    def _stands_by(self) -> bool:
        return self._relayed and not self._session_required

    def _step(self) -> float:
        if self._stands_by:
            # The session is forgotten before it is closed, so that no registration uses it.
            session, self.session = self.session, None
            self._close(session)
            self._failover.hang_up()  # on every step, since a write may have connected again
            return self._settings.ttl
        asked = now()
        if self._abandoned:
            self.session, self._abandoned = None, False
        try:
            with self._failover.use() as link:
                self._beat(link.connection)
        except Exception as error:
            self.error = as_discovery_error(error)
            self._failures += 1
            if self._failures % len(self._failover):
                return 0.0  # there is an endpoint left to try
        else:
            self._answered_at, self.error, self._failures = asked, self._refusal, 0
            self.notifier.check()
            self._on_answer()
        return max(0.0, asked + jitter(self._settings.period) - now())

    def _beat(self, connection: Connection) -> None:
        try:
            if Capability.SESSIONS in self._backend.capabilities:
                self._hold_session(connection)
        except (AccessDenied, Refused) as refusal:
            if self._refusal is None:
                log.info("going on without a session: %s", refusal)
            self.session, self._refusal = None, refusal
            # Consul logs every denial, so a client with a read-only token asks only rarely.
            self._ask_again_at = now() + (MAX_DELAY if isinstance(refusal, AccessDenied) else 0)
        if self.session is None:
            connection.ping()

    def _hold_session(self, connection: Connection) -> None:
        if self.session is not None:
            try:
                connection.renew_session(self.session)
            except SessionExpired:
                log.warning("the session expired; opening a new one")
                self.session = None
                self._expirations += 1
            except AccessDenied as error:
                # Newer etcd releases deny the renewal if any one key on the lease is denied. The
                # records that are still allowed move to a new lease before this one runs out.
                log.warning("the session may not be renewed; opening a new one: %s", error)
                self.session = None
        if self.session is None and now() >= self._ask_again_at:
            self.session, self._refusal = connection.open_session(), None

    def _end_session(self) -> None:
        self._close(None if self._abandoned else self.session)

    def _close(self, session: str | None) -> None:
        if session is not None:  # on failure, it expires by itself
            with contextlib.suppress(DiscoveryError), self._failover.use() as link:
                link.connection.close_session(session)
