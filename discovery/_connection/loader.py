"""Finding a backend by its URL scheme."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import metadata

from .._config import parse_url, resolve_settings
from .._model import ConfigError
from ..backend import Backend

GROUP = "discovery.backends"


def load_backend(url: str, arguments: Mapping[str, object]) -> Backend:
    parsed = parse_url(url)
    kind = find_backend(parsed.backend)
    with _importing(parsed.backend, kind.__module__):  # the backend may import its library only now
        return kind(resolve_settings(parsed, arguments, kind.options))


def find_backend(scheme: str) -> type[Backend]:
    point = _find(scheme)
    with _importing(scheme, point.module):
        kind: type[Backend] = point.load()
    return kind


@contextlib.contextmanager
def _importing(scheme: str, module: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        remedy = f"Install the dependencies of {module}."
        if module.startswith("discovery_backends."):
            remedy = (
                f"Install discovery-watch with its {scheme!r} extra, from where you got it."
                f' In a checkout that is pip install ".[{scheme}]".'
            )
        raise ConfigError(f"{scheme}:// cannot be loaded ({error}). {remedy}") from error


def _find(scheme: str) -> metadata.EntryPoint:
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
        # Look in this package first, so that a starting worker need not read all packages'
        # metadata.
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
