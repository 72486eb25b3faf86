import contextlib
import gc
import os
import signal
import stat
import sys
import threading
import types
import uuid

import hypothesis
import psutil
import pytest

import discovery

pytest.register_assert_rewrite("testbed", "tests.support")

from testbed.consul import Consul  # noqa: E402
from testbed.etcd import Etcd  # noqa: E402
from testbed.host import Host  # noqa: E402
from testbed.kubernetes import Kubernetes  # noqa: E402
from tests.support.clock import time_from  # noqa: E402
from tests.support.registries import KINDS  # noqa: E402
from tests.support.waiting import TTL, eventually  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

REAL = ["etcd", "consul"]

# A shell's background job ignores SIGINT and SIGQUIT, and `nohup` ignores SIGHUP. The commands that
# the tests signal would inherit that, but they do not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

for variable in list(os.environ):  # no test may reach a registry that it did not start
    if (
        variable.startswith(("DISCOVERY_", "CONSUL_", "ETCDCTL_", "KUBE"))
        and "_BIN" not in variable
    ):
        del os.environ[variable]
os.environ["KUBECONFIG"] = os.devnull

# Container images often set these. With the first, a child's `print` goes out in pieces, and a log
# line can land between them. With the second, every child compiles the library again.
for variable in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(variable, None)
sys.dont_write_bytecode = False

# With these, etcd and Consul spend a third less CPU on the little work that a test gives them.
os.environ.update(GOGC="400", GOMAXPROCS="1")


def pytest_addoption(parser):
    parser.addoption(
        "--registry",
        metavar="MODULE:CLASS",
        help="Run tests/test_contract.py on this registry alone. See docs/backends.md.",
    )


def pytest_collection_finish():
    gc.freeze()  # or each collection in a test would walk through all that has been imported


def python_threads():
    """Without the stand-ins for gRPC's own threads, which Python never forgets."""
    return {each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}


def open_sockets():
    """Each as its descriptor and its inode, since descriptors are used again."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found.add((fd, status.st_ino))
    return found


def connections_since(sockets):
    """Asks psutil only about new sockets, because it reads the whole machine's tables."""
    new = {fd for fd, _ in open_sockets() - sockets}
    return [c for c in psutil.Process().net_connections("inet") if c.fd in new] if new else []


@pytest.fixture(autouse=True)
def nothing_leaks():
    threads, sockets = python_threads(), open_sockets()
    yield
    with contextlib.suppress(AssertionError):
        eventually(lambda: python_threads() <= threads and not connections_since(sockets), 3)
    assert python_threads() - threads == set()
    assert connections_since(sockets) == []


@pytest.fixture
def keep(nothing_leaks):
    """Enters a context manager for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def connect(keep):
    def connect(where, **options):
        url = where if isinstance(where, str) else where.url
        return keep(discovery.Client(url, **{"ttl": TTL, **options}))

    return connect


@pytest.fixture
def host(keep):
    """A directory for relays. Ask for it before making clients, so that it outlasts them."""
    return keep(Host())


@pytest.fixture
def gate(keep):
    """An event for listeners and checks to block on. It opens when the test ends."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def name():
    """For a service or a prefix that no other test uses."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="session")
def shared():
    with Etcd() as etcd, Consul() as consul:
        yield {"etcd": etcd, "consul": consul}


@pytest.fixture
def etcd(shared):
    """Shared between tests, which must leave it running."""
    return shared["etcd"]


@pytest.fixture
def consul(shared):
    """Shared between tests, which must leave it running."""
    return shared["consul"]


@pytest.fixture(scope="session")
def apiserver():
    with Kubernetes() as cluster:
        yield cluster


@pytest.fixture
def kubernetes(apiserver):
    """It is slow to start, so tests share it. One may stop it, and the next finds it running."""
    apiserver.start()
    return apiserver


@pytest.fixture
def memory(keep):
    return keep(KINDS["memory"]())


@pytest.fixture(params=KINDS)
def registry(request, shared, memory):
    """Each backend, shared."""
    return shared.get(request.param, memory)


@pytest.fixture(params=REAL)
def real(request, shared):
    """Each real server, shared."""
    return shared[request.param]


@pytest.fixture(params=KINDS)
def own_registry(request, keep):
    """Each backend, for this test alone."""
    return keep(KINDS[request.param]())


@pytest.fixture(params=REAL)
def single(request, keep):
    """Each real server, for this test alone."""
    return keep(KINDS[request.param]())


@pytest.fixture(params=REAL)
def trio(request, keep):
    """A three-node cluster of each kind."""
    return keep(KINDS[request.param](3))


@pytest.fixture
def clock():
    """The library's time is `clock.now`, and stands still until the test sets it."""
    clock = types.SimpleNamespace(now=0.0)
    with time_from(lambda: clock.now):
        yield clock
