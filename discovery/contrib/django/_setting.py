"""The DISCOVERY setting."""

from collections.abc import Mapping

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from discovery import ConfigError

from .._webapp import WebApp

_DEFAULTS: dict[str, object] = {"URL": None, "OPTIONS": {}, "SERVICES": (), "HEALTH_MAX_AGE": None}
# A dict of at most one entry. `setdefault` settles a race without a lock, which a fork could catch.
_made: dict[None, WebApp] = {}


class BadSetting(ImproperlyConfigured, ConfigError):
    """The DISCOVERY setting cannot be used."""

    __module__ = "discovery.contrib.django"


def get_web_app() -> WebApp:
    return _made.get(None) or _made.setdefault(None, _make())


def forget_web_app(setting: str, **signal: object) -> None:
    if setting == "DISCOVERY" and (web_app := _made.pop(None, None)):
        web_app.client.close()


def _make() -> WebApp:
    given = getattr(settings, "DISCOVERY", {})
    if not isinstance(given, Mapping):
        raise BadSetting('DISCOVERY must be a dict, such as {"URL": "etcd://127.0.0.1:2379"}')
    for key in given.keys() - _DEFAULTS.keys():
        raise BadSetting(
            f"DISCOVERY has no key {key!r}. It takes {', '.join(_DEFAULTS)};"
            " the client's options, such as ttl, go into OPTIONS."
        )
    try:
        return WebApp(*{**_DEFAULTS, **given}.values())
    except ConfigError as error:
        raise BadSetting(f"DISCOVERY: {error}") from error
