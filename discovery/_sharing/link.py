"""Whether a client's watches go through the relay, wait for one, or go direct.

    waiting --answers--> shared --silent, or ends twice within ttl--> direct
       |  ^---ends---------'  ^-------------------answers--------------'|
       '--fails, or takes too long--------------------------------------'

Waiting for a new relay spares the registry a host's worth of connections that would last a second.
"""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._connection import Failover, Heartbeat, IdentityGuard
from .._model import Members, Target, Unavailable, client_closed
from .._threads import Backoff, CallbackPool, Condition, Process, Scheduler, StepThread, jitter, now
from .._watch import Source, Store
from ..backend import Backend
from .address import access_digest
from .channel import MAX_WAIT, Channel, explain_failure
from .control import Control
from .doubt import Doubt
from .protocol import Hello, Identity, Terms, Unwelcome, Welcome, to_text
from .source import SharedSource
from .starter import RelayStarter

log = logging.getLogger("discovery")

UNWELCOME_TTLS = 10  # in units of `ttl`, until a relay that has declined is asked again
START_TIMEOUT = 15.0
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.1  # while another worker starts the relay


class RelayLink:
    """A client's link to the relay. Its thread finds or starts one, then receives its proofs."""

    def __init__(
        self,
        backend: Backend,
        starter: RelayStarter,
        heartbeat: Heartbeat,
        identity: IdentityGuard,
        failover: Failover,
        scheduler: Scheduler,
        pool: CallbackPool,
        on_return: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._settings = settings = backend.settings
        self._starter = starter
        self._heartbeat = heartbeat
        self._identity = identity
        self._failover = failover
        self._scheduler = scheduler
        self._pool = pool
        self._on_return = on_return
        self._silence = 2 * settings.timeout  # the relay reports at least twice in this time
        self._backoff = Backoff(reset_after=settings.ttl, longest=settings.ttl)
        self._changed = Condition()
        self._channel: Channel | None = None
        self._control: Control | None = None
        self._direct = False
        self._wait_until = math.inf
        self._lost_at = -math.inf
        self.thread = StepThread("relay", self._step)
        heartbeat.expect_relay(self.thread)

    def start(self) -> Unavailable | None:
        return self._scheduler.launch(self.thread)

    def source(self, target: Target | Members, store: Store[Any], direct: Source) -> Source:
        return SharedSource(self, self._backend, target, store, direct)

    @property
    def control(self) -> Control | None:
        control = self._control
        return None if control is None or control.failure else control

    def await_control(self, cancelled: Callable[[], bool]) -> Control | None:
        """Wait for the relay, or return None to go direct. Call `wake_waiters` after cancelling."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.control or self._direct or self.thread.stopped or cancelled()
            )
            return self.control

    def wake_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self.thread.stop()
        self.wake_waiters()
        if channel := self._channel:
            channel.interrupt()

    def _step(self) -> float:
        if not self._direct:
            patience = min(MAX_WAIT, self._settings.ttl)
            self._wait_until = now() + patience
            self._scheduler.after(patience, self._stop_waiting)
        try:
            with contextlib.ExitStack() as stack:
                failure = self._receive_reports(self._find_relay(stack))
        except Exception as error:
            failure = error
        else:
            relapsed, self._lost_at = now() - self._lost_at < self._settings.ttl, now()
            if isinstance(failure, ConnectionError) and not relapsed:
                return 0.0
        self._go_direct(explain_failure(failure))
        if isinstance(failure, Unwelcome):
            return jitter(UNWELCOME_TTLS * self._settings.ttl)
        return self._backoff.failed(now())

    def _find_relay(self, stack: contextlib.ExitStack) -> Control:
        """Connect to the relay, starting one if nothing listens. `stack` closes the connection."""
        path, deadline = self._starter.address.socket(), now() + START_TIMEOUT
        pause, launched = FIRST_PAUSE, False
        while not (control := self._greet(path, stack)):
            with self._starter.lock(path) as our_turn:
                if our_turn:
                    if control := self._greet(path, stack):
                        break
                    if launched:
                        raise ConnectionError(f"it exited at once: see {path.with_suffix('.log')}")
                    self._starter.start(path, START_TIMEOUT, lambda: self.thread.stopped)
                    launched = True
                    continue
            if now() > deadline:
                raise TimeoutError("another process is still starting it")
            self.thread.pause(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
        return control

    def _greet(self, path: Path, stack: contextlib.ExitStack) -> Control | None:
        """Connect and say hello. Return None if there is no relay, or it is leaving or frozen."""
        known = Identity.of(self._identity)
        hello = Hello(Process().pid, Terms.of(self._settings), known, access_digest(self._backend))
        with contextlib.ExitStack() as attempt:
            self._channel = channel = attempt.enter_context(Channel())
            if self.thread.stopped:
                raise client_closed()
            asked = now()
            try:
                welcome = channel.open(path, hello, Welcome, min(self._silence, MAX_WAIT))
            except (FileNotFoundError, ConnectionError, TimeoutError):
                return None
            channel.set_timeout(self._silence)
            stack.push(attempt.pop_all())
        return Control(path, channel, welcome, asked)

    def _receive_reports(self, control: Control) -> Exception:
        """Take in reports until the relay is lost, and return why it was."""
        with self._changed:
            returned, self._direct = self._direct, False
            self._control, self._wait_until = control, math.inf
            self._changed.notify_all()
        welcome = control.welcome
        where = f"logs to {to_text(welcome.log)}" if welcome.log else "runs in the foreground"
        log.info("watching through the relay, process %d, which %s", welcome.pid, where)
        try:
            if returned:
                self._on_return()
            doubt = Doubt(self._settings, self._failover, self._pool)
            while True:
                reports = control.next_reports()
                self._backoff.succeeded(now())
                self._identity.adopt(reports.identity.registry, reports.identity.endpoints)
                error = reports.problem.error if reports.problem else None
                doubt.consider(error, is_answered=reports.answered_at > -math.inf)
                self._heartbeat.relayed(control.local(reports.answered_at), error)
        except Exception as error:
            return control.end(error)

    def _stop_waiting(self) -> None:
        with self._changed:
            if (left := self._wait_until - now()) <= 0:
                self._go_direct("it has not answered yet")
            elif left < math.inf:
                self._scheduler.after(left, self._stop_waiting)

    def _go_direct(self, reason: str) -> None:
        with self._changed:
            if self._direct or self.thread.stopped:
                return
            self._direct, self._wait_until = True, math.inf
            self._changed.notify_all()
            self._heartbeat.go_direct()
        log.warning("watching the registry directly until there is a relay: %s", reason)
