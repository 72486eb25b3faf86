"""A client's threads and connections in one process."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._connection import Failback, Failover, Heartbeat, IdentityGuard
from .._locking import LockKeeper
from .._members import MemberSource
from .._model import Members, Target
from .._registration import RegistrationManager
from .._threads import CallbackPool, PerProcess, Scheduler, StepThread, await_log, now
from .._watch import (
    JOIN_TIMEOUT,
    FreshnessChecker,
    RegistrySource,
    Source,
    Store,
    Watch,
    WatchManager,
)
from ..backend import Backend

if TYPE_CHECKING:
    from .._sharing import RelayStarter

log = logging.getLogger("discovery")

MAX_CLOSE = 0.9  # seconds, since a close is promised to take less than one
LOCKS_TIMEOUT = 0.6
MANY_CLIENTS = 10

# A runtime's threads keep it alive after the application has dropped its client.
_runtimes: "PerProcess[weakref.WeakKeyDictionary[Runtime, Backend]]" = PerProcess(
    lambda parent: weakref.WeakKeyDictionary()
)
_warned = threading.Lock()  # taken once, and never released


def warn_of_unclosed_clients(backend: Backend) -> None:
    """Warn, once in a process, if many clients of this registry are running already."""
    runtimes = _runtimes.get()
    if len(runtimes) < MANY_CLIENTS or _warned.locked():
        return
    alive = (runtime for reference in runtimes.keyrefs() if (runtime := reference()))
    running = [
        runtimes[each] for each in alive if each.heartbeat.thread.started and not each.closed
    ]
    count = sum(other.identity() == backend.identity() for other in running)
    if count >= MANY_CLIENTS and _warned.acquire(blocking=False):
        log.warning(
            "%d clients of one registry are running in this process, each with threads of its own."
            " Is a Client made for each request, and never closed? Make one and share it.",
            count,
            stack_info=True,
            stacklevel=3,
        )


class Runtime:
    """A client's working parts in one process. Each thread starts only when it first has work."""

    def __init__(
        self,
        backend: Backend,
        parent: "Runtime | None" = None,
        starter: "RelayStarter | None" = None,
    ) -> None:
        self.closed = False
        self.lock = threading.RLock()
        """Guards the client's table of watchers. It is here so that a forked child gets its own."""
        self._scheduler = scheduler = Scheduler()
        self._pool = pool = CallbackPool(scheduler)
        self.identity: IdentityGuard = IdentityGuard(
            backend, scheduler, pool, parent.identity if parent else None
        )

        self._backend = backend
        self.failover = self._new_failover()
        self.heartbeat = Heartbeat(backend, self.failover, scheduler, pool, self._registry_answered)
        checker = FreshnessChecker(backend.settings.period, self.failover, scheduler)
        self.watches: WatchManager = WatchManager(
            backend, self._new_source, checker, self.heartbeat, scheduler, pool
        )
        self._relay = None
        if starter:
            from .._sharing import RelayLink

            self._relay = RelayLink(
                backend,
                starter,
                self.heartbeat,
                self.identity,
                self.failover,
                scheduler,
                pool,
                self.watches.interrupt,
            )
        # A failover of its own, so that a watch's error does not move records to another agent.
        self.registrations = RegistrationManager(
            backend, self._new_failover(), self.heartbeat, scheduler, pool
        )
        self.locks = LockKeeper(backend.settings, self._new_failover(), scheduler, pool)
        _runtimes.get()[self] = backend
        if parent:
            self.heartbeat.notifier.inherit(parent.heartbeat.notifier)
            if parent.closed:
                self.locks.close()
                self.halt()

    def close(self, *, deregister: bool) -> None:
        """Withdraw records, end the session if the registry answers, and briefly await threads."""
        self.begin_to_close(deregister=deregister)()

    def begin_to_close(self, *, deregister: bool) -> Callable[[], None]:
        """Start closing without waiting, and return a function that finishes the job."""
        # Records and locks go first, since others depend on them and the process may end midway.
        records = self.registrations.close(deregister=deregister)
        self.locks.close()
        watches = self.watches.close()
        # The time counts from here. Code that a signal handler interrupted can hold up the above.
        return functools.partial(self._finish, now(), records, watches)

    def _finish(self, started: float, records: list[Any], watches: list[Watch[Any]]) -> None:
        deadline = self.registrations.await_withdrawal(records, started)
        self.locks.await_leaving(started + LOCKS_TIMEOUT)
        self.heartbeat.thread.join(deadline)
        self.halt()
        self.heartbeat.notifier.check()
        deadline = min(now() + JOIN_TIMEOUT, started + MAX_CLOSE)
        for thread in self._threads + [watch.loop.thread for watch in watches]:
            thread.join(deadline)
        self.locks.renewer.join(deadline)
        self._pool.join(deadline)
        await_log(deadline)

    def halt(self) -> None:
        """Cut every connection and stop, without telling the registry."""
        self.closed = True
        self.failover.close()
        self.identity.close()
        self.locks.failover.close()
        if self._relay:
            self._relay.close()
        self.registrations.reconciler.failover.close()
        for thread in self._threads:
            thread.stop()

    @property
    def _threads(self) -> list[StepThread]:
        return [
            self.registrations.reconciler.thread,
            self.heartbeat.thread,
            *self.watches.checker.threads,
            *([self._relay.thread] if self._relay else []),
            *self.locks.all_threads(),
            self._scheduler.thread,
        ]

    def _registry_answered(self) -> None:
        self.watches.registry_answered()
        self.registrations.reconciler.registry_answered()

    def _new_failover(self) -> Failover:
        return Failback(self._backend, self.identity.admit, self._scheduler, self._pool).failover

    def _new_source(self, target: Target | Members, store: Store[Any]) -> Source:
        settings = self._backend.settings
        direct = (
            MemberSource(store, settings, self._new_failover())
            if isinstance(target, Members)
            else RegistrySource(target, store, settings, self.failover, self.watches.checker)
        )
        return self._relay.source(target, store, direct) if self._relay else direct
