"""A web app's client, which its tests can point at another registry."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from .._connection import Urls, load_registries, registry_urls
from .._model import Closed
from .client import Client, move_client

_CARRIED = ("ttl", "audit_interval", "ready_timeout", "advertise")


class AppClient:
    """Holds a web app's `client`, which can be pointed at other registries.

    Unless it is closed, the client stays the same object, so what the app made from it at import
    keeps working.
    """

    _all: ClassVar["weakref.WeakSet[AppClient]"] = weakref.WeakSet()
    _redirects: ClassVar[list[str]] = []

    def __init__(self, url: Urls, options: Mapping[str, Any]) -> None:
        self._given = registry_urls(url), options
        url, options = self._effective(anew=True)
        self.client = Client(url, **options)
        self._in_use = url, options
        self._all.add(self)

    def configure(self, url: Urls, options: Mapping[str, Any]) -> None:
        """Apply new settings. If they are invalid, raise `ConfigError` and keep the old ones."""
        url = registry_urls(url)
        load_registries(url, options)  # only to check the settings
        self._given = url, options
        try:
            self._move(anew=True)
        except Closed:
            url, options = self._in_use = self._effective(anew=True)
            self.client = Client(url, **options)

    @classmethod
    @contextlib.contextmanager
    def redirect(cls, url: str) -> Iterator[None]:
        """Inside the block, every app's client uses this `memory://` registry.

        The exception is an app that is configured inside the block with another named `memory://`
        URL.
        """
        cls._redirects.append(url)
        try:
            cls._move_all()
            yield
        finally:
            cls._redirects.remove(url)
            cls._move_all()

    @classmethod
    def _move_all(cls) -> None:
        for each in list(cls._all):
            with contextlib.suppress(Closed):
                cls._move(each, anew=False)

    def _move(self, *, anew: bool) -> None:
        wanted = self._effective(anew=anew)
        if anew or wanted != self._in_use:
            move_client(self.client, *wanted)
            self._in_use = wanted

    def _effective(self, *, anew: bool) -> tuple[list[str], Mapping[str, Any]]:
        urls, options = self._given
        if not self._redirects or urls == self._redirects[-1:]:
            return urls, options
        settings = [each.backend.settings for each in load_registries(urls, options)]
        if anew and all(each.url.backend == "memory" and each.url.hosts for each in settings):
            return urls, options
        return self._redirects[-1:], {name: getattr(settings[0], name) for name in _CARRIED}
