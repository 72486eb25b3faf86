"""Puts together what `share=` needs. It imports that late, since most clients do not share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from .._config import parse_url, resolve_settings
from .._connection import load_backend
from .._model import ConfigError, Unavailable
from ..backend import Backend
from .runtime import Runtime

if TYPE_CHECKING:
    from .._relay import Server
    from .._sharing import RelayStarter


def find_starter(
    backend: Backend, url: str, options: Mapping[str, object]
) -> "RelayStarter | None":
    """Return what starts the relay for the backend made from `url`, or None for direct watches."""
    if not backend.settings.share:
        return None
    from .._sharing import RelayAddress, RelayStarter

    address = RelayAddress.of(backend)
    if address and backend.settings.decode and not backend.service_layout():
        raise ConfigError(f"{backend.settings.url.backend}:// cannot have both share= and decode=")
    own = resolve_settings(parse_url(url), options, backend.options).options
    return RelayStarter(address, "discovery._client.daemon:serve", url, own) if address else None


def open_relay(url: str, options: Mapping[str, object], log_file: str | None) -> "Server":
    """Return a relay that is already listening. With `log_file`, it exits after its last worker."""
    from .._relay import Server
    from .._sharing import RelayAddress

    def load(terms: dict[str, Any]) -> Backend:
        settings = resolve_settings(parse_url(url), {**options, **terms}, backend.options)
        return type(backend)(attrs.evolve(settings, share=False, cache_dir=None, decode=None))

    backend = load_backend(url, options)
    if (address := RelayAddress.of(backend)) is None:
        raise ConfigError(
            f"{backend.settings.url.backend}:// needs no relay, and does not support one"
        )
    load({})  # this imports the registry's client library, before any worker waits for it
    try:
        return Server(backend, address.socket(), lambda terms: Runtime(load(terms)), log_file)
    except OSError as error:
        raise Unavailable(f"the relay cannot listen: {error}") from None
