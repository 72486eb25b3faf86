"""A web app's client, which its tests can point at another registry."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from .._config import parse_url
from .._connection import load_backend, registry_url
from .._model import Closed
from .client import Client, move_client

_CARRIED = ("ttl", "audit_interval", "ready_timeout", "advertise")


class AppClient:
    """`client` stays the same object, so what the app made from it at import keeps working."""

    _all: ClassVar["weakref.WeakSet[AppClient]"] = weakref.WeakSet()
    _redirects: ClassVar[list[str]] = []

    def __init__(self, url: str | None, options: Mapping[str, Any]) -> None:
        self._given = registry_url(url), options
        url, options = self._effective(anew=True)
        self.client = Client(url, **options)
        self._in_use = url, options
        self._all.add(self)

    def configure(self, url: str | None, options: Mapping[str, Any]) -> None:
        """Take new settings. If they cannot be used, raise `ConfigError` and keep the old."""
        url = registry_url(url)
        load_backend(url, options)  # only to check the settings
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

        Only settings that are made in the block, and name another such registry, are obeyed.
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

    def _effective(self, *, anew: bool) -> tuple[str, Mapping[str, Any]]:
        url, options = self._given
        parsed = parse_url(url)
        obeyed = anew and parsed.backend == "memory" and parsed.hosts
        if not self._redirects or obeyed or url == self._redirects[-1]:
            return url, options
        settings = load_backend(url, options).settings
        return self._redirects[-1], {name: getattr(settings, name) for name in _CARRIED}
