import pytest


@pytest.fixture
def share(host, connect):
    """Makes a client that shares its watches on `host`."""
    return lambda where, **options: connect(where, share=host.folder, **options)
