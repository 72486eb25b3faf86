"""The pytest plugin, which pytest finds by its entry point."""

import os
from collections.abc import Iterator

import pytest

from ._registry import MemoryRegistry

pytest.register_assert_rewrite("discovery.testing.contract", "discovery.testing._waiting")


@pytest.fixture
def discovery_registry(monkeypatch: pytest.MonkeyPatch) -> Iterator[MemoryRegistry]:
    """An empty registry in memory, which `DISCOVERY_URL` names during the test.

    If that variable already names a memory registry, that one is used, so clients that the app
    made when it was imported see it too.
    """
    url = os.environ.get("DISCOVERY_URL", "")
    with MemoryRegistry(url if url.startswith("memory://") else None) as registry:
        registry.settle()
        monkeypatch.setenv("DISCOVERY_URL", registry.url)
        yield registry
