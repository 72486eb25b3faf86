"""The ordinary grpcio channel to one instance, and the state of its connection."""

import contextlib
import threading
import time
from typing import Any

import grpc

State = grpc.ChannelConnectivity

_STATES = {state.value[0]: state for state in State}  # type: ignore[index,unused-ignore]


def _unwrapped(channel: Any) -> Any:
    """Return grpcio's core channel. Each wrapper that a tracer adds has the next in `_channel`."""
    while not hasattr(channel, "check_connectivity_state"):
        channel = channel._channel  # noqa: SLF001
    return channel


class Subchannel:
    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.callables: dict[object, Any] = {}
        """The multi-callable of each method, which is reused between calls as in a plain stub."""
        self.dialing_since: float | None = None
        """When `state` first saw the current attempt to connect, or None if there is none."""
        # The public way to the state, `subscribe`, answers later, on a thread that it starts for
        # each channel.
        self._core = _unwrapped(channel)

    def state(self, *, try_to_connect: bool) -> State:
        try:
            state = _STATES[self._core.check_connectivity_state(try_to_connect)]
        except ValueError:  # it has just been closed
            return State.SHUTDOWN
        if state in (State.READY, State.TRANSIENT_FAILURE):
            self.dialing_since = None
        elif try_to_connect and self.dialing_since is None:
            self.dialing_since = time.monotonic()
        return state

    def close_soon(self) -> None:
        """Close on a new thread. A close waits for the channel's thread, which may be this one."""
        closer = threading.Thread(
            target=self.channel.close, name="discovery-grpc-close", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # without a thread, the garbage collector closes it
            closer.start()
