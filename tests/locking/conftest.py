from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def pool(keep):
    return keep(ThreadPoolExecutor(8))
