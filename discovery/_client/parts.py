"""Selects which of a client's registries a watch or a registration goes to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._model import ConfigError, Service, Target
from ..backend import Backend, Capability

if TYPE_CHECKING:
    from .client import Client


def parts_of(client: Client) -> list[Client]:
    """Return a client for each registry, with that registry as its `backend`, to pass to `ask`."""
    return client._parts


def parts_with(client: Client, target: Target) -> list[Client]:
    """Return the clients whose registry could hold the target, or raise `ConfigError` if none."""
    candidates = client._parts if isinstance(target, Service) else [client]
    return _accepting(candidates, lambda backend: backend.check(target))


def registering_parts(client: Client) -> list[Client]:
    """Return the non-fallback clients that can register. Raise `ConfigError` if there is none."""

    def require(backend: Backend) -> None:
        backend.require(Capability.REGISTRATION)
        if (layout := backend.service_layout()) and layout.style != "default":
            raise ConfigError(
                f"layout={layout.style} is only for reading that framework's records."
                " Register through a client without layout=."
            )

    return _accepting([each for each in client._parts if not each._is_fallback], require)


def _accepting(parts: list[Client], check: Callable[[Backend], None]) -> list[Client]:
    accepting, errors = [], []
    for part in parts:
        try:
            check(part.backend)
            accepting.append(part)
        except ConfigError as error:
            errors.append(error)
    if not accepting:
        raise errors[0]
    return accepting
