"""gRPC under gevent. Without gevent's patches, none of this does anything."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator

SPARE_THREADS = 10  # gevent's default, left for the application and for name lookups

_calls: set[object] = set()


def suit_gevent() -> None:
    """gRPC blocks every greenlet unless it is told."""
    if _is_patched():
        _tell_grpc()


@contextlib.contextmanager
def room_to_block() -> Iterator[None]:
    """Each stream waits on a thread of gevent's pool, so ten watches would starve all else."""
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
def _tell_grpc() -> None:
    importlib.import_module("grpc.experimental.gevent").init_gevent()
