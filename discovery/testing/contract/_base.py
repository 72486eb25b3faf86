"""The fixtures of the contract's tests."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import pytest

from discovery import Client
from discovery.backend import Capability

from .._waiting import TTL

Connect = Callable[..., Client]


class Operator(Protocol):
    """A running registry, and ways to change it that do not go through this library.

    For `Capability.KEYS`, also define `transact(values)`, which writes keys in one step and deletes
    those whose value is None. For `Capability.SESSIONS`, define `expire_session(id)`.
    """

    url: str

    def add_instance(self, name: str, id: str, port: int) -> None:
        """Add an instance of the service `name`, with the host 127.0.0.1."""

    def remove_instance(self, name: str, id: str) -> None: ...

    def stop(self) -> None:
        """Begin an outage."""

    def start(self) -> None:
        """End the outage, with the data as it was."""

    def wipe(self) -> None:
        """Lose all data, and go on serving."""


def needs(registry: Operator, capability: Capability) -> None:
    with Client(registry.url) as client:
        if capability not in client.backend.capabilities:
            pytest.skip(f"the backend does not claim the capability {capability.value!r}")


class Fixtures:
    @pytest.fixture
    def registry(self) -> Operator:
        """A registry for this test alone."""
        pytest.fail("give the subclass of BackendContract a fixture `registry`", pytrace=False)

    @pytest.fixture
    def shared_registry(self, registry: Operator) -> Operator:
        """A registry for tests that never stop it. Override this if starting one is slow."""
        return registry

    @pytest.fixture
    def connect(self) -> Iterator[Connect]:
        with contextlib.ExitStack() as stack:

            def connect(registry: Operator, **options: Any) -> Client:
                return stack.enter_context(Client(registry.url, ttl=TTL, **options))

            yield connect

    @pytest.fixture
    def name(self) -> str:
        """A name for a service or a prefix that no other test uses."""
        return f"t{uuid.uuid4().hex[:10]}"
