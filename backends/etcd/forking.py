"""Making gRPC safe to use in a child that was forked while the parent was watching."""

import functools
import os

import grpc

_VARIABLE, _EXPERIMENT = "GRPC_EXPERIMENTS", "pollset_alternative"


@functools.cache
def configure_grpc() -> None:
    """Have each call wait on its own. This has no effect if the process has used gRPC already.

    By default, threads wait for replies through a poller that the whole process shares. gRPC does
    not reset it on a fork while a thread is waiting, and a watch always is, so about one child in
    three aborts. The variable is put back at once, so that other programs do not inherit it.
    """
    before = os.environ.get(_VARIABLE)
    if _EXPERIMENT in (before or ""):  # it may also have been turned off on purpose
        return
    os.environ[_VARIABLE] = ",".join(filter(None, [before, _EXPERIMENT]))
    try:
        grpc.insecure_channel("dns:///unused.invalid").close()  # reads it; connects to nothing
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before
