"""gRPC under gevent. Without gevent's patches, none of this does anything."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator

SPARE_THREADS = 10  # gevent's default, left for the application and for name lookups

_calls: set[object] = set()


def adapt_to_gevent() -> None:
    """Switch gRPC to its gevent mode. Without that, one call blocks every greenlet."""
    if _is_patched():
        _init_grpc()


@contextlib.contextmanager
def reserve_gevent_thread() -> Iterator[None]:
    """Grow gevent's thread pool for one more stream, since each waits on one of its threads."""
    token = object()
    if _is_patched():
        _calls.add(token)
        pool = sys.modules["gevent"].get_hub().threadpool
        pool.maxsize = max(pool.maxsize, len(_calls) + SPARE_THREADS)
    try:
        yield
    finally:
        _calls.discard(token)


def _is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("socket"))


@functools.cache
def _init_grpc() -> None:
    importlib.import_module("grpc.experimental.gevent").init_gevent()
