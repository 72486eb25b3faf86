"""The plain channel to one instance, and how its connection stands."""

import contextlib
import threading
import time
from typing import Any

import grpc

State = grpc.ChannelConnectivity

_STATES = {state.value[0]: state for state in State}  # type: ignore[index,unused-ignore]


def _unwrapped(channel: Any) -> Any:
    """Tracers wrap a channel in others, each of which has the next as `_channel`."""
    while not hasattr(channel, "check_connectivity_state"):
        channel = channel._channel  # noqa: SLF001
    return channel


class Subchannel:
    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.callables: dict[object, Any] = {}
        """For each method. A plain stub does not make one for each call either."""
        self.dialing_since: float | None = None
        """As far as `state` has seen."""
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
        """A close waits for the channel's own thread, and may be asked for on that thread."""
        closer = threading.Thread(
            target=self.channel.close, name="discovery-grpc-close", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # without a thread, the garbage collector closes it
            closer.start()
