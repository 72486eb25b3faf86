"""The plain channels to a service's instances, and what their errors say about an instance."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from discovery import Balancer, Change, DiscoveryError, Instance, ServiceWatcher, Subscription
from discovery.toolkit import join_address

from .._calls import Call, Fault, Route, Rules

_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,  # or a new server would inherit its address's backoff
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, the timeout of a connect
    "grpc.max_reconnect_backoff_ms": 3000,
}
_NO_CONNECTION = ("failed to connect to all addresses", "errors resolving", "DNS resolution failed")
_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}  # type: ignore[index,unused-ignore]


class Instances:
    def __init__(
        self,
        watcher: ServiceWatcher,
        balancer: Balancer,
        rules: Rules,
        credentials: grpc.ChannelCredentials | None,
        server_name: str | Callable[[Instance], str] | None,
        options: Sequence[tuple[str, Any]],
        compression: grpc.Compression | None,
    ) -> None:
        self.closed = False
        self._watcher = watcher
        self._balancer = balancer
        self._route: Route[grpc.Channel] = Route(rules, _close_soon)
        self._credentials = credentials
        self._server_name = server_name
        self._options = _OPTIONS | dict(options)
        self._compression = compression
        self._subscriptions: list[Subscription] = []  # one, unless first calls have raced

    def call(self, key: str | bytes | None, timeout: float | None) -> Call[grpc.Channel]:
        """Raises a `DiscoveryError` if there is nothing to call."""
        self.require_open()
        if not self._subscriptions:
            self._subscribe()
        return self._route.call(self._balancer, key, timeout)

    def channel(self, call: Call[grpc.Channel]) -> grpc.Channel:
        instance, authority = call.instance, self._authority(call.instance)
        return call.connection(
            authority, lambda: self._connect(instance.host, call.port, authority)
        )

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("Cannot invoke RPC on closed channel!")  # as gRPC's own says

    def states(self, *, try_to_connect: bool) -> list[grpc.ChannelConnectivity]:
        states = []
        for channel in self._route.pools.get().connections():
            with contextlib.suppress(ValueError):  # it has just been closed
                states.append(_state(channel, try_to_connect))
        return states

    def open_one_more(self) -> None:
        """Open a channel to an instance that has none yet.

        Raises a `DiscoveryError` if there is no instance.
        """
        self.require_open()
        pool, rules = self._route.pools.get(), self._route.rules
        if not self._subscriptions:
            self._subscribe()
        before = len(pool.connections())
        for instance in self._balancer.candidates(max_age=rules.max_age, timeout=0):
            if port := rules.port_of(instance):
                authority = self._authority(instance)
                connect = functools.partial(self._connect, instance.host, port, authority)
                pool.give_back(pool.take(instance, port, authority, connect))
                if len(pool.connections()) > before:
                    return

    def close(self) -> None:
        self.closed = True
        for subscription in self._subscriptions:
            subscription.close()
        for channel in self._route.pools.get().drain():
            channel.close()

    def _authority(self, instance: Instance) -> str | None:
        return self._server_name(instance) if callable(self._server_name) else self._server_name

    def _connect(self, host: str, port: int, authority: str | None) -> grpc.Channel:
        self.require_open()
        target = f"dns:///{join_address(host, port)}"  # or a host named `unix` would be a path
        named = {"grpc.default_authority": authority} if authority else {}
        options = list({**self._options, **named}.items())
        if self._credentials is None:
            return grpc.insecure_channel(target, options, self._compression)
        return grpc.secure_channel(target, self._credentials, options, self._compression)

    def _subscribe(self) -> None:
        """Calls retire channels too, but there may be none for a long time."""
        retire = weakref.WeakMethod(self._retire_removed)  # so that a dropped channel is collected

        def listener(change: Change[Instance]) -> None:
            if method := retire():
                method(change)

        with contextlib.suppress(DiscoveryError):  # the next call tries again
            subscription = self._watcher.subscribe(listener)
            self._subscriptions.append(subscription)
            weakref.finalize(self, subscription.close).atexit = False

    def _retire_removed(self, change: Change[Instance]) -> None:
        if gone := {instance.address for instance in change.removed.values()}:
            self._route.pools.get().retire(lambda key: key[0] in gone)


def fault_of(error: Any, call: Call[grpc.Channel], channel: grpc.Channel) -> Fault:
    """For an error with the code UNAVAILABLE.

    Its text alone proves nothing, since a server may pass on the error of a call of its own. That
    one names another address, and leaves this channel connected.
    """
    details = error.details() or ""
    ours = call.instance.host in details or f":{call.port}:" in details
    if details.startswith(_NO_CONNECTION) and ours:
        with contextlib.suppress(ValueError):
            if _state(channel, False) is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                return Fault.NOT_SENT
    return Fault.MAYBE_SENT


def _state(channel: Any, try_to_connect: bool) -> grpc.ChannelConnectivity:
    """The public way, `subscribe`, answers later, on a thread that it starts for each channel."""
    return _STATES[channel._channel.check_connectivity_state(try_to_connect)]  # noqa: SLF001


def _close_soon(channel: grpc.Channel) -> None:
    """A close waits for the channel's own thread, and may be asked for on that thread."""
    with contextlib.suppress(RuntimeError):  # without a thread, the garbage collector closes it
        threading.Thread(target=channel.close, name="discovery-grpc-close", daemon=True).start()
