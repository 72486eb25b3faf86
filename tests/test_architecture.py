"""The rules that docs/architecture.md states about imports, forks and public names."""

import ast
import importlib
import importlib.util
import inspect
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import discovery

ROOT = Path(__file__).parent.parent

# A package imports only from the rows above its own.
LAYERS = [
    {"_model"},
    {"_config", "_threads"},
    {"_formats"},
    {"backend", "_helpers"},
    {"_connection"},
    {"_watch"},
    {"_keys", "_locking", "_members", "_registration", "_routing", "_sharing", "_union"},
    {"_relay"},
    {"_client"},
    {"", "relay", "toolkit"},  # "" is discovery/__init__.py
]
ROW = {package: row for row, packages in enumerate(LAYERS) for package in packages}
PUBLIC = ("discovery", "discovery.backend", "discovery.relay", "discovery.toolkit")
BEYOND_PUBLIC = {("_cli", "_client"), ("contrib", "_helpers")}


def modules(*folders):
    """Each source file's path, and the name under which it is imported."""
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            yield path, "discovery_" + name if folder == "backends" else name


def imports(source, module):
    """Each import as (module, name), with relative ones resolved."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(written, module.rpartition(".")[0])
            yield from ((origin, alias.name) for alias in node.names)


def package_of(module):
    top, _, rest = module.removesuffix(".__init__").partition(".")
    return rest.partition(".")[0] if top == "discovery" else top


def is_allowed(module, origin, name):
    here, there = package_of(module), package_of(origin)
    if origin.partition(".")[0] not in ("discovery", "discovery_backends") or here == there:
        return True
    if name not in getattr(importlib.import_module(origin), "__all__", ()):
        return False
    if here in ROW:
        return origin == f"discovery.{there}" and ROW.get(there, len(LAYERS)) < ROW[here]
    return origin in PUBLIC or here == "__main__" or (here, there) in BEYOND_PUBLIC


def test_imports_go_one_way_and_use_only_what_a_package_offers():
    assert [
        (module, origin, name)
        for path, module in modules("discovery", "backends")
        for origin, name in imports(path.read_text(), module)
        if not is_allowed(module, origin, name)
    ] == []


@pytest.mark.parametrize(
    ("module", "line", "allowed"),
    [
        ("discovery._watch.loop", "from .._model import Instance", True),
        ("discovery._watch.loop", "from .._model.instance import Instance", False),
        ("discovery._watch.loop", "from .._routing import Balancer", False),
        ("discovery._routing.ring", "from .._registration import Check", False),
        ("discovery._watch.loop", "from discovery_backends.file import FileBackend", False),
        ("discovery.contrib.flask", "from discovery import Client", True),
        ("discovery.contrib.flask", "from .._model import Instance", False),
        ("discovery_backends.etcd.keys", "from discovery import _model", False),
    ],
)
def test_that_rule_can_fail(module, line, allowed):
    assert [is_allowed(module, *each) for each in imports(line, module)] == [allowed]


def test_benchmarks_import_nothing_from_the_tests():
    assert [
        module
        for path, module in modules("benchmarks", "testbed")
        for origin, _ in imports(path.read_text(), module)
        if package_of(origin) == "tests"
    ] == []


def test_one_module_detects_forks():
    assert {
        module
        for path, module in modules("discovery", "backends")
        if "os.getpid" in (text := path.read_text()) or "register_at_fork" in text
        if not module.startswith("discovery._cli.wrapping.")  # it makes processes, and signals them
    } == {"discovery._threads.process"}


def test_each_package_is_installed_and_says_what_it_does():
    listed = (ROOT / "setup.cfg").read_text().split()
    for path, module in modules("discovery", "backends"):
        if path.name == "__init__.py":
            assert module.removesuffix(".__init__") in listed
            assert ast.get_docstring(ast.parse(path.read_text())), module


@pytest.mark.parametrize(
    "module",
    [*PUBLIC, "discovery.testing", "discovery.testing.contract", "discovery.contrib.django"],
)
def test_public_classes_name_a_public_module_that_has_them(module):
    module = importlib.import_module(module)
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)) and "discovery" in value.__module__:
            assert "._" not in value.__module__, name
            assert getattr(importlib.import_module(value.__module__), name) is value


def test_a_traceback_shows_the_name_to_catch(discovery_registry):
    with pytest.raises(discovery.NoInstances) as caught:
        discovery_registry.client().watch_service("api").select()
    assert traceback.format_exception_only(caught.value)[0].startswith("discovery.NoInstances: ")


def test_importing_the_package_loads_no_network_library_and_no_optional_part():
    program = "import discovery, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = {"ssl", "http.client", "grpc", "consul", "click", "ifaddr", "difflib"}
    assert not set(loaded) & {*unwanted, "discovery._sharing", "discovery._relay"}


def test_the_watch_package_knows_of_no_relay():
    sources = [path.read_text().lower() for path, _ in modules("discovery/_watch")]
    assert len(sources) > 10 and not any("relay" in text for text in sources)
