"""The pytest plugin, which pytest finds by its entry point."""

import os
from collections.abc import Iterator

import pytest

from discovery.toolkit import AppClient

from ._registry import MemoryRegistry

pytest.register_assert_rewrite("discovery.testing.contract", "discovery.testing._waiting")


@pytest.fixture
def discovery_registry(monkeypatch: pytest.MonkeyPatch) -> Iterator[MemoryRegistry]:
    """An empty `MemoryRegistry`, whose URL is in `DISCOVERY_URL` during the test.

    The clients of the Django app and the Flask extension use it, whatever their settings say. If
    the variable already names a memory registry, that one is used, so other clients that the app
    made when it was imported see it too.
    """
    url = os.environ.get("DISCOVERY_URL", "")
    with MemoryRegistry(url if url.startswith("memory://") else None) as registry:
        registry.settle()
        monkeypatch.setenv("DISCOVERY_URL", registry.url)
        with AppClient.redirect(registry.url):
            yield registry
