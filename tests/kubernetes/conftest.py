import pytest

from testbed.kubernetes import KubernetesMeddler


@pytest.fixture
def meddler(kubernetes, keep):
    return keep(KubernetesMeddler(kubernetes))


@pytest.fixture
def namespace(kubernetes, name):
    kubernetes.add_namespace(name)
    return name
