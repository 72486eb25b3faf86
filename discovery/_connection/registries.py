"""The registries that a client's URLs name, and which of them each option is meant for."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._config import is_common, parse_url, takes_option
from .._model import ConfigError, unquoted
from ..backend import Backend
from .loader import find_backend, load_backend

Urls = str | Sequence[str] | None

_SCHEME = r"[A-Za-z][\w.+-]*://"
_BETWEEN_URLS = re.compile(rf"(?<![,\s])(?<!fallback=)\s+(?=(?:fallback=)?{_SCHEME}|fallback=$)")
_RUN_TOGETHER = re.compile(rf"\?.*[,;|\s]\s*{_SCHEME}|.[,;|\s]fallback\s*=", re.DOTALL)
_FALLBACK = "fallback="


class Registry(NamedTuple):
    url: str
    options: Mapping[str, object]
    backend: Backend
    is_fallback: bool


def registry_urls(urls: Urls) -> list[str]:
    """Return the given URLs, or else $DISCOVERY_URL's. A fallback's begins with `fallback=`."""
    if not (found := _split(urls) or _split(os.environ.get("DISCOVERY_URL"))):
        raise ConfigError(
            "no registry URL: pass one, such as etcd://127.0.0.1:2379, or set DISCOVERY_URL"
        )
    return found


def load_registries(urls: Urls, options: Mapping[str, object]) -> list[Registry]:
    """Load each URL's backend, with the fallbacks last. No network is touched."""
    options = dict(options)
    listed = [*registry_urls(urls), *(_FALLBACK + u for u in _split(options.pop("fallback", None)))]
    listed = sorted((u for u in listed if u != _FALLBACK), key=lambda u: u.startswith(_FALLBACK))
    if not listed or listed[0].startswith(_FALLBACK):
        raise ConfigError("a fallback needs a main registry: give that one's URL too")
    plain = [each.removeprefix(_FALLBACK) for each in listed]
    registries = [
        Registry(url, own, load_backend(url, own), url != given)
        for url, given, own in zip(plain, listed, _share_out(plain, options), strict=True)
    ]
    _check_apart([each.backend for each in registries])
    return registries


def _split(urls: object) -> list[str]:
    if urls is None:
        return []
    if isinstance(urls, list | tuple):
        return [url for each in urls for url in _split(each)]
    if not isinstance(urls, str):
        raise ConfigError(f"a registry's URL must be text, not {type(urls).__name__}")
    found = _BETWEEN_URLS.split(text) if (text := unquoted(urls)) else []
    # Otherwise one registry's URL, with its secret, would be sent to another as part of a token.
    if text.startswith("[") or any(map(_RUN_TOGETHER.search, found)):
        raise ConfigError(
            "separate the URLs of several registries with a space and nothing else, and write a"
            " fallback as fallback=URL"
        )
    return found


def _share_out(urls: list[str], options: Mapping[str, object]) -> list[dict[str, object]]:
    """Return the options for each registry, giving an option only to those that take it.

    Raise `ConfigError` if a backend's own option could be meant for several different registries.
    """
    if len(urls) == 1:
        return [dict(options)]
    parsed = [parse_url(url) for url in urls]
    kinds = [find_backend(url.backend) for url in parsed]
    shares: list[dict[str, object]] = [{} for _ in urls]
    for name, value in options.items():
        takers = [index for index, kind in enumerate(kinds) if _takes(kind, name)]
        servers = {(parsed[n].backend, parsed[n].transport, parsed[n].hosts) for n in takers}
        if len(servers) > 1 and value not in (None, "") and not is_common(name):
            raise ConfigError(
                f"{name}= could be meant for several of the registries: give it in the URL of each"
                " that it is for"
            )
        for index in takers or [0]:  # if none takes it, the first reports the unknown option
            shares[index][name] = value
    return shares


def _takes(kind: type[Backend], option: str) -> bool:
    if option == "decode":
        return kind.service_layout is not Backend.service_layout
    return takes_option(option, kind.options)


def _check_apart(backends: list[Backend]) -> None:
    for index, backend in enumerate(backends):
        for earlier in backends[:index]:
            if earlier.identity() == backend.identity():
                raise ConfigError(f"the registry {backend.identity()} is named twice")
            is_alike = type(earlier) is type(backend)
            if is_alike and backend.variables and set(earlier.endpoints) != set(backend.endpoints):
                raise ConfigError(
                    f"${min(backend.variables)} could be meant for several of the registries. Unset"
                    " it, or give the later one its own value in its URL."
                )
