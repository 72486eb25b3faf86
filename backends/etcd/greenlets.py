"""gRPC under gevent."""

import functools
import importlib
import sys


def suit_gevent() -> None:
    """Once gevent has patched the process, gRPC blocks every greenlet unless it is told."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("socket"):
        _tell_grpc()


@functools.cache
def _tell_grpc() -> None:
    importlib.import_module("grpc.experimental.gevent").init_gevent()
