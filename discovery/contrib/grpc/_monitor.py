"""A channel's connectivity, for `subscribe` and `grpc.channel_ready_future`."""

import logging
import threading
import time
from collections.abc import Callable

import grpc

from discovery import DiscoveryError

from ._instances import POLL, Instances

log = logging.getLogger("discovery")

State = grpc.ChannelConnectivity
Callback = Callable[[State], None]


class Monitor:
    """Polls the channel's state for subscribers, on a thread that runs only while there are any."""

    def __init__(self, instances: Instances) -> None:
        self._instances = instances
        self._lock = threading.RLock()
        self._told: dict[Callback, State | None] = {}
        self._connecting = self._running = False

    def add(self, callback: Callback, try_to_connect: bool) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="discovery-grpc-state", daemon=True).start()
            self._told[callback], self._running = None, True
            self._connecting |= bool(try_to_connect)

    def remove(self, callback: Callback) -> None:
        with self._lock:
            self._told.pop(callback, None)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._told or self._instances.closed:
                    self._running = self._connecting = False
                    return
            state = self._look()
            with self._lock:
                self._connecting &= state is not State.READY
                due = [callback for callback, told in self._told.items() if told is not state]
                self._told.update(dict.fromkeys(due, state))
            for callback in due:
                try:
                    callback(state)
                except Exception:
                    log.exception("the connectivity callback %r raised", callback)
            time.sleep(POLL)

    def _look(self) -> State:
        try:
            return self._instances.state(try_to_connect=self._connecting)
        except (DiscoveryError, ValueError):
            return State.TRANSIENT_FAILURE
