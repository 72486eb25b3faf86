"""A client's threads and connections in one process."""

import threading
from typing import Any

from ._callbacks import CallbackPool
from ._clock import now
from ._endpoints import Endpoints
from ._heartbeat import Heartbeat
from ._keeper import Keeper
from ._loop import WatchLoop
from ._prover import Prover
from ._thread import StepThread
from ._timer import Timer
from .backend import Backend

GOODBYE = 0.6  # for the registry to take note of a close
JOIN = 0.2  # for interrupted threads to end


class Runtime:
    """Making one starts nothing: each thread starts when it first has work."""

    def __init__(self, backend: Backend) -> None:
        self.settings = backend.settings
        self.lock = threading.Lock()
        self.timer = Timer()
        self.pool = CallbackPool(self.timer)
        self.endpoints = Endpoints(backend)
        self.prover = Prover(self.settings.period)
        self.heartbeat = Heartbeat(
            self.settings, self.endpoints, self.timer, self.pool, self._registry_answered
        )
        self.keeper = Keeper(backend, self.heartbeat)
        self._loops: set[WatchLoop[Any]] = set()

    def adopt(self, loop: WatchLoop[Any]) -> None:
        with self.lock:
            if not loop.thread.stopped:
                self._loops.add(loop)
        loop.thread.start()
        self.heartbeat.thread.start()

    def release(self, loop: WatchLoop[Any]) -> None:
        with self.lock:
            self._loops.discard(loop)

    def close(self, loops: list[WatchLoop[Any]]) -> None:
        """Say goodbye to the registry if it listens, then wait briefly for every thread."""
        deadline = self.keeper.close(GOODBYE)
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
        self.endpoints.close()
        self.keeper.endpoints.close()
        for thread in self._threads:
            thread.stop()

    @property
    def _threads(self) -> list[StepThread]:
        return [self.keeper.thread, self.heartbeat.thread, self.prover.thread, self.timer.thread]

    def _registry_answered(self) -> None:
        with self.lock:
            loops = list(self._loops)
        for loop in loops:
            loop.registry_answered()
        self.keeper.registry_answered()
