"""The backend contract, on every backend here, or on the one that `--registry` names."""

import pkgutil

import pytest

from discovery._cli.local.kubernetes import slices_in
from discovery.testing import contract
from tests.support.registries import KINDS

EXAMPLE = "discovery_sqlite.testing:Registry"
OTHERS = [EXAMPLE, "tests.released.backend:Registry", "tests.support.registries:File"]


def pytest_generate_tests(metafunc):
    given = metafunc.config.getoption("registry")
    if given and ":" not in given:
        pytest.fail(f"--registry takes MODULE:CLASS, such as {EXAMPLE}", pytrace=False)
    metafunc.parametrize("kind", [given] if given else [*KINDS, "kubernetes", *OTHERS])


class TestContract(contract.BackendContract):
    @pytest.fixture
    def registry(self, kind, keep, request):
        if kind == "kubernetes":
            (cluster := request.getfixturevalue(kind)).call("DELETE", slices_in("default"))
            return cluster
        return keep((KINDS.get(kind) or pkgutil.resolve_name(kind))())

    @pytest.fixture
    def shared_registry(self, kind, request):
        return request.getfixturevalue(kind if kind in KINDS else "registry")
