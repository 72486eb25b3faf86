"""Importing a registry's client library only if it is needed.

A process whose watches go through a relay may never need protobuf or py-consul.
"""

import importlib.util
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from discovery.toolkit import at_fork

T = TypeVar("T")

# A fork waits until an import is done, since the child could neither finish nor restart it.
_importing = threading.RLock()
at_fork(
    before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
)


class Deferred(Generic[T]):
    """Holds the result of `load`, which imports `packages`. A missing package raises at once."""

    def __init__(self, load: Callable[[], T], *packages: str, lazy: bool) -> None:
        for name in packages:
            if importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self._load = load
        self._value = None if lazy else load()

    def get(self) -> T:
        if self._value is None:
            with _importing:
                self._value = self._value or self._load()
        return self._value
