"""The DISCOVERY setting."""

from collections.abc import Mapping

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from ..._errors import ConfigError
from .._web import Site

_DEFAULTS: dict[str, object] = {"URL": None, "OPTIONS": {}, "SERVICES": (), "HEALTH_MAX_AGE": None}
_made: dict[None, Site] = {}  # setdefault settles a race without a lock that a fork could catch


class BadSetting(ImproperlyConfigured, ConfigError):
    pass


def get_site() -> Site:
    return _made.get(None) or _made.setdefault(None, _make())


def forget_site(setting: str, **signal: object) -> None:
    if setting == "DISCOVERY" and (site := _made.pop(None, None)):
        site.client.close()


def _make() -> Site:
    given = getattr(settings, "DISCOVERY", {})
    if not isinstance(given, Mapping):
        raise BadSetting('DISCOVERY must be a dict, such as {"URL": "etcd://127.0.0.1:2379"}')
    for key in given.keys() - _DEFAULTS.keys():
        raise BadSetting(
            f"DISCOVERY has no key {key!r}. It takes {', '.join(_DEFAULTS)};"
            " the client's options, such as ttl, go into OPTIONS."
        )
    try:
        return Site(*{**_DEFAULTS, **given}.values())
    except ConfigError as error:
        raise BadSetting(f"DISCOVERY: {error}") from error
