"""The application's view of the session."""

import contextlib
from collections.abc import Callable

from .._model import SessionStatus, Unavailable, check_callable
from .._threads import Audience, Subscription
from .heartbeat import Heartbeat


class Session:
    """Says whether the client can reach the registry, by the heartbeat that renews its session.

    Get it from `Client.session`. Reading `status` or subscribing starts the heartbeat.
    """

    def __init__(self, heartbeat: Callable[[], Heartbeat], audience: Audience) -> None:
        self._heartbeat = heartbeat
        self._audience = audience

    @property
    def started(self) -> bool:
        """Whether the heartbeat has been started in this process. Asking does not start it."""
        return self._heartbeat().thread.started

    @property
    def status(self) -> SessionStatus:
        with contextlib.suppress(Unavailable):  # the next use tries again
            self._heartbeat().start()
        return self._heartbeat().status()

    def subscribe(self, listener: Callable[[SessionStatus], object]) -> Subscription:
        """Call `listener` with the status now, and whenever its state changes."""
        check_callable(listener, "a listener")
        token, heartbeat = object(), self._heartbeat()
        heartbeat.start()
        heartbeat.notifier.add(token, listener)
        return self._audience.subscribe(
            cancel=lambda: self._heartbeat().notifier.remove(token),
            resume=lambda: self._heartbeat().start(),
        )
