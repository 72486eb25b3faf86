import pytest

from discovery import Client
from discovery.testing import MemoryRegistry


@pytest.fixture
def a(keep):
    return keep(MemoryRegistry())


@pytest.fixture
def b(keep):
    return keep(MemoryRegistry())


@pytest.fixture
def union(a, b, keep):
    return keep(Client([a.url, b.url], ttl=3))
