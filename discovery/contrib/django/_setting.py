"""The DISCOVERY setting."""

from collections.abc import Mapping

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from discovery import ConfigError

from .._webapp import WebApp

_DEFAULTS: dict[str, object] = {"URL": None, "OPTIONS": {}, "SERVICES": (), "HEALTH_MAX_AGE": None}
# Holds the one `WebApp`. `setdefault` settles a race with no lock, which a fork could leave held.
_made: dict[None, WebApp] = {}
_outdated: set[None] = set()  # not empty while the web app has yet to take a changed setting


class BadSetting(ImproperlyConfigured, ConfigError):
    """The DISCOVERY setting cannot be used."""

    __module__ = "discovery.contrib.django"


def get_web_app() -> WebApp:
    try:
        web_app = _made.get(None) or _made.setdefault(None, WebApp(*_read()))
        if _outdated:
            web_app.configure(*_read())
            _outdated.clear()
    except ConfigError as error:
        raise BadSetting(f"DISCOVERY: {error}") from error
    return web_app


def follow_setting(setting: str, **signal: object) -> None:
    """Apply a changed setting. The client stays the same object, as modules may have kept it."""
    if setting == "DISCOVERY" and (web_app := _made.get(None)):
        _outdated.add(None)
        try:
            get_web_app()
        except BadSetting:  # the next use reports it
            web_app.configure("memory://unconfigured", {}, (), None)


def _read() -> list[object]:
    given = getattr(settings, "DISCOVERY", {})
    if not isinstance(given, Mapping):
        raise ConfigError('it must be a dict, such as {"URL": "etcd://127.0.0.1:2379"}')
    for key in given.keys() - _DEFAULTS.keys():
        raise ConfigError(
            f"it has no key {key!r}. It takes {', '.join(_DEFAULTS)};"
            " the client's options, such as ttl, go into OPTIONS."
        )
    return list({**_DEFAULTS, **given}.values())
