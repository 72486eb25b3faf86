"""What watches need from a relay. The package `_sharing` provides it."""

from typing import Any, Protocol

from .._model import Members, Target, Unavailable
from .store import Store


class RelayedWatch(Protocol):
    """One watch's way through the relay, which its loop prefers to the registry's endpoints."""

    @property
    def is_available(self) -> bool: ...

    def follow(self) -> bool:
        """Keep the store current until the relay is lost. False, if the watch must go direct."""

    def close(self) -> None:
        """Make `follow` return, now and from now on."""


class Relay(Protocol):
    def start(self) -> Unavailable | None:
        """Return why its thread has to wait, if it does."""

    def watch(self, target: Target | Members, store: Store[Any]) -> RelayedWatch: ...
