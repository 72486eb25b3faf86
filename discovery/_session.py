"""The public face of the client's session."""

from collections.abc import Callable

from ._arguments import check_callable
from ._heartbeat import Heartbeat
from ._status import SessionStatus
from ._subscription import Subscription


class Session:
    """Says whether the registry can be reached. Using it starts the heartbeat."""

    def __init__(self, heartbeat: Callable[[], Heartbeat]) -> None:
        self._heartbeat = heartbeat

    @property
    def status(self) -> SessionStatus:
        return self._started().status()

    def subscribe(self, listener: Callable[[SessionStatus], object]) -> Subscription:
        """Call `listener` with the status now, and whenever its state changes."""
        check_callable(listener, "a listener")
        token = object()
        self._started().announcer.add(token, listener)
        return Subscription(lambda: self._heartbeat().announcer.remove(token))

    def _started(self) -> Heartbeat:
        heartbeat = self._heartbeat()
        heartbeat.thread.start()
        return heartbeat
