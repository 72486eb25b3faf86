"""A client's threads and connections in one process."""

import threading

from .._connection import Failover, Heartbeat
from .._registration import RegistrationManager
from .._threads import CallbackPool, Scheduler, StepThread, now
from .._watch import JOIN_TIMEOUT, WatchManager
from ..backend import Backend


class Runtime:
    """Making one starts nothing: each thread starts when it first has work."""

    def __init__(self, backend: Backend, parent: "Runtime | None") -> None:
        self.closed = False
        self.lock = threading.RLock()
        """For the client's table of watchers. It is here so that a forked child gets a new one."""
        self._scheduler = scheduler = Scheduler()
        self._pool = pool = CallbackPool(scheduler)
        self.failover = Failover(backend)
        self.heartbeat = Heartbeat(backend, self.failover, scheduler, pool, self._registry_answered)
        self.watches = WatchManager(backend, self.failover, self.heartbeat, scheduler, pool)
        self.registrations = RegistrationManager(backend, self.heartbeat, scheduler, pool)
        if parent:
            self.heartbeat.notifier.inherit(parent.heartbeat.notifier)
            if parent.closed:
                self.halt()

    def close(self, *, deregister: bool) -> None:
        """Withdraw and end the session if the registry answers. Then wait briefly for threads."""
        watches = self.watches.close()
        deadline = self.registrations.close(deregister=deregister)
        self.heartbeat.thread.stop()
        self.heartbeat.thread.join(deadline)
        self.halt()
        self.heartbeat.notifier.check()
        deadline = now() + JOIN_TIMEOUT
        for thread in self._threads + [watch.loop.thread for watch in watches]:
            thread.join(deadline)
        self._pool.join(deadline)

    def halt(self) -> None:
        """Cut every connection and stop, without telling the registry."""
        self.closed = True
        self.failover.close()
        self.registrations.reconciler.failover.close()
        for thread in self._threads:
            thread.stop()

    @property
    def _threads(self) -> list[StepThread]:
        return [
            self.registrations.reconciler.thread,
            self.heartbeat.thread,
            self.watches.checker.thread,
            self._scheduler.thread,
        ]

    def _registry_answered(self) -> None:
        self.watches.registry_answered()
        self.registrations.reconciler.registry_answered()
