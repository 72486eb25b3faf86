import contextlib
import importlib
import re
import shutil
import subprocess
import sys

import pytest

from discovery import Balancer
from discovery.contrib.grpc import channel
from tests.support.greeter import (
    Server,
    stubs,
)
from tests.support.webservers import EXAMPLES


@pytest.fixture(scope="session", autouse=True)
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    shutil.copy(EXAMPLES / "grpc_app" / "greeter.proto", folder)
    command = re.search(r"^\$ python (.*)", (EXAMPLES.parent / "grpc.md").read_text(), re.M)[1]
    subprocess.run([sys.executable, *command.split()], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        services = importlib.import_module("greeter_pb2_grpc")
        stubs.Text = importlib.import_module("greeter_pb2").Text
    stubs.Stub, stubs.add_servicer = services.GreeterStub, services.add_GreeterServicer_to_server
    return folder


@pytest.fixture
def client(discovery_registry):
    return discovery_registry.client(ready_timeout=0.5)


@pytest.fixture
def serve(discovery_registry, keep):
    def serve(fault=None, credentials=None, **fields):
        server = keep(contextlib.closing(Server(fault, credentials)))
        server.instance = discovery_registry.add("api", f"127.0.0.1:{server.port}", **fields)
        return server

    return serve


@pytest.fixture
def dial(client, keep):
    return lambda **options: stubs.Stub(keep(channel(client, "api", **options)))


@pytest.fixture
def prefer(client):
    """Options with which instances in the zone "first" are tried first."""
    return lambda: {"balancer": Balancer(client.watch_service("api"), zone="first")}
