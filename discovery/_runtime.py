"""A client's threads and connections in one process."""

import threading
from typing import Protocol

from ._callbacks import CallbackPool
from ._clock import now
from ._desk import Desk
from ._endpoints import Endpoints
from ._heartbeat import Heartbeat
from ._prover import Prover
from ._thread import StepThread
from ._timer import Timer
from .backend import Backend

JOIN = 0.2  # how long a close waits for interrupted threads to end


class Loop(Protocol):
    thread: StepThread

    def registry_answered(self) -> None: ...

    def stop(self) -> None: ...


class Runtime:
    """Making one starts nothing: each thread starts when it first has work."""

    def __init__(self, backend: Backend, inherited: "Runtime | None") -> None:
        self.backend = backend
        self.settings = backend.settings
        self.closed = False
        self.lock = threading.RLock()
        self.timer = Timer()
        self.pool = CallbackPool(self.timer)
        self.endpoints = Endpoints(backend)
        self.prover = Prover(self.settings.period, len(self.endpoints))
        self.heartbeat = Heartbeat(
            self.settings, self.endpoints, self.timer, self.pool, self._registry_answered
        )
        self.desk = Desk(backend, self.heartbeat, self.timer, self.pool)
        self._loops: set[Loop] = set()
        if inherited:
            self.heartbeat.announcer.inherit(inherited.heartbeat.announcer)
            if inherited.closed:
                self.halt()

    def adopt(self, loop: Loop) -> None:
        with self.lock:
            if not loop.thread.stopped:
                self._loops.add(loop)
        loop.thread.start()
        self.heartbeat.thread.start()

    def release(self, loop: Loop) -> None:
        with self.lock:
            self._loops.discard(loop)

    def close(self, loops: list[Loop], *, deregister: bool) -> None:
        """Say goodbye to the registry if it listens, then wait briefly for every thread."""
        deadline = self.desk.close(deregister=deregister)
        self.heartbeat.thread.stop()
        self.heartbeat.thread.join(deadline)
        self.halt()
        self.heartbeat.announcer.look()
        deadline = now() + JOIN
        for thread in self._threads + [loop.thread for loop in loops]:
            thread.join(deadline)
        self.pool.join(deadline)

    def halt(self) -> None:
        """Cut every connection and stop, with no word to the registry."""
        self.closed = True
        self.endpoints.close()
        self.desk.keeper.endpoints.close()
        for thread in self._threads:
            thread.stop()

    @property
    def _threads(self) -> list[StepThread]:
        return [
            self.desk.keeper.thread,
            self.heartbeat.thread,
            self.prover.thread,
            self.timer.thread,
        ]

    def _registry_answered(self) -> None:
        with self.lock:
            loops = list(self._loops)
        for loop in loops:
            loop.registry_answered()
        self.desk.keeper.registry_answered()
