"""Finding a backend by its URL scheme."""

import contextlib
import os
from collections.abc import Mapping
from importlib import metadata

from .._config import parse_url, resolve_settings
from .._model import ConfigError, unquoted
from ..backend import Backend

GROUP = "discovery.backends"


def registry_url(url: str | None) -> str:
    if url is None or url == "":
        url = os.environ.get("DISCOVERY_URL", "")
    if isinstance(url, str) and not unquoted(url):
        raise ConfigError(
            "no registry URL: pass one, such as etcd://127.0.0.1:2379, or set DISCOVERY_URL"
        )
    return url


def load_backend(url: str, arguments: Mapping[str, object]) -> Backend:
    parsed = parse_url(url)
    scheme, point = parsed.backend, _find(parsed.backend)
    try:
        backend_class: type[Backend] = point.load()
        return backend_class(resolve_settings(parsed, arguments, backend_class.options))
    except ImportError as error:
        remedy = f"Install the dependencies of {point.module}."
        if point.module.startswith("discovery_backends."):
            remedy = (
                f"Install discovery-watch with its {scheme!r} extra, from where you got it."
                f' In a checkout that is pip install ".[{scheme}]".'
            )
        raise ConfigError(f"{scheme}:// cannot be loaded ({error}). {remedy}") from error


def _find(scheme: str) -> metadata.EntryPoint:
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
        # Ours first, which spares a worker's boot the reading of every package's metadata.
        return metadata.distribution("discovery-watch").entry_points.select(group=GROUP)[scheme]
    points = metadata.entry_points(group=GROUP)
    if scheme in ("http", "https") and scheme not in points.names:
        suffix = "+https" if scheme == "https" else ""
        raise ConfigError(
            f"{scheme}:// does not say which kind of registry this is:"
            f" write etcd{suffix}:// or consul{suffix}://"
        )
    if scheme not in points.names:
        known = ", ".join(f"{name}://" for name in sorted(points.names)) or "none"
        raise ConfigError(
            f"no backend handles {scheme}://. Use an installed one ({known}), or install a"
            f" package that adds {scheme!r} to the entry-point group {GROUP}."
        )
    return points[scheme]
