"""The two things that grpcio's single-threaded streams have no public way to do.

They use its private attributes, and do nothing where those are missing.
"""

from typing import Any

from grpc._cython import cygrpc  # type: ignore[attr-defined]


def free_cancelled(call: Any) -> None:
    """grpcio frees a call, and the socket under it, only when all of its events are read."""
    while hasattr(call, "_consume_next_event") and call._state.due:
        call._consume_next_event()


def start_half_open(start: Any, request: Any, **options: Any) -> Any:
    """Start a call, and leave its sending side open. `etcd grpc-proxy` ends it otherwise.

    grpcio's public way to do so costs a second thread for each stream.
    """
    if not hasattr(getattr(start, "_channel", None), "segregated_call"):
        return start(request, **options)
    start._channel = _NeverClosing(start._channel)
    call = start(request, **options)
    call._state.due.discard(cygrpc.OperationType.send_close_from_client)
    return call


class _NeverClosing:
    """Stands in for grpcio's inner channel, and drops the half-close from a call's operations."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def segregated_call(self, *arguments: Any) -> Any:
        *before, batches, context, handle = arguments
        close = cygrpc.OperationType.send_close_from_client
        kept = tuple(
            (tuple(each for each in operations if each.type() != close), tag)
            for operations, tag in batches
        )
        return self._channel.segregated_call(*before, kept, context, handle)
