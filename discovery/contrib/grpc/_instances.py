"""Keeps an ordinary grpcio channel to each instance of a service, and picks one for each call."""

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grpc

from discovery import (
    Attempt,
    Balancer,
    Change,
    Client,
    Closed,
    DiscoveryError,
    Instance,
    Subscription,
)
from discovery.toolkit import PerProcess, join_address

from .._calls import Call, Options, Route
from .._pool import Key, Pool
from ._subchannel import State, Subchannel
from ._timers import Timers

_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,  # or a new server would inherit its address's backoff
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, the timeout of a connect
    "grpc.max_reconnect_backoff_ms": 3000,
}
POLL = 0.05  # seconds for which a check of the connections' states is reused
MAX_DIALS = 16  # the most connection attempts that one call waits for at a time


class Instances:
    def __init__(
        self,
        client: Client,
        service: str,
        balancer: Balancer | None,
        options: Options,
        credentials: grpc.ChannelCredentials | None,
        server_name: str | Callable[[Instance], str] | None,
        channel_options: Sequence[tuple[str, Any]],
        compression: grpc.Compression | None,
    ) -> None:
        self.closed = False
        self.options = options
        self.timers: PerProcess[Timers] = PerProcess(lambda parent: Timers())
        self._watch = functools.partial(client.watch_service, service)
        self._watch()  # this checks the name
        self._route = Route(self._watch, balancer, options)
        self._pools: PerProcess[Pool[Subchannel]]
        self._pools = PerProcess(lambda parent: Pool(Subchannel.close_soon))
        self._credentials = credentials
        self._server_name = server_name
        self._channel_options = _OPTIONS | dict(channel_options)
        self._compression = compression
        self._subscriptions: list[Subscription] = []  # one, unless first calls have raced
        self._subscribed_for: Balancer | None = None
        self._last_look = -math.inf, False

    def call(
        self, key: str | bytes | None, timeout: float | None, report: Callable[[Attempt], None]
    ) -> Call[Subchannel]:
        """Begin a call to the service. Raises a `DiscoveryError` if there is no instance."""
        self.require_open()
        call = Call(self._route, self._pools.get(), key, timeout, report)
        self._subscribe()
        return call

    def choose(self, call: Call[Subchannel], patience: float) -> int | None:
        """Return the index of the first candidate that has connected or failed, or None to wait.

        Once a candidate has been connecting for `patience` seconds, the next one is dialed too.
        """
        self.require_open()
        for index in range(MAX_DIALS):
            if not (candidate := call.peek(index)):
                break
            lease = call.hold(*self._way_to(*candidate))
            if time.monotonic() - lease.heard_at < POLL:  # it has just answered: skip the check
                return index
            state = lease.connection.state(try_to_connect=True)
            if state is State.READY:
                lease.heard_at = lease.heard_at or time.monotonic()
            if state in (State.READY, State.TRANSIENT_FAILURE):
                return index
            if time.monotonic() - (lease.connection.dialing_since or 0.0) < patience:
                break
        return None

    def subchannel(self, call: Call[Subchannel]) -> Subchannel:
        (*_, authority), connect = self._way_to(call.instance, call.port)
        return call.connection(authority, connect)

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("Cannot invoke RPC on closed channel!")  # the same error as grpcio's

    def state(self, *, try_to_connect: bool) -> State:
        """Return the connectivity of the whole service, which is READY if any instance is.

        With `try_to_connect`, raises a `DiscoveryError` if the service has no instance.
        """
        self.require_open()
        pool = self._pools.get()
        if try_to_connect:
            candidates = itertools.chain(*self._route.tiers(None, 0))
            pool.keep_only(self._route.balancer.eligible, self.options.port_of)
            self._subscribe()
        states = [each.state(try_to_connect=try_to_connect) for each in pool.connections()]
        if State.READY in states:
            return State.READY
        for instance in candidates if try_to_connect else ():
            if port := self.options.port_of(instance):
                pool.give_back(pool.take(*self._way_to(instance, port)))
                if len(pool.connections()) > len(states):  # each check dials one more instance
                    break
        if State.CONNECTING in states:
            return State.CONNECTING
        if states and State.IDLE not in states:
            return State.TRANSIENT_FAILURE
        return State.CONNECTING if try_to_connect else State.IDLE

    def is_worth_trying(self) -> bool:
        """Whether calls with `wait_for_ready` should try again now. They all share one check."""
        looked_at, is_worth = self._last_look
        if time.monotonic() - looked_at >= POLL:
            try:
                is_worth = self.state(try_to_connect=True) is State.READY
            except DiscoveryError as error:
                is_worth = isinstance(error, Closed)  # so that the waiting calls fail
            self._last_look = time.monotonic(), is_worth
        return is_worth

    def close(self) -> None:
        self.closed = True
        for subscription in self._subscriptions:
            subscription.close()
        for subchannel in self._pools.get().drain():
            subchannel.channel.close()

    def _way_to(self, instance: Instance, port: int) -> tuple[Key, Callable[[], Subchannel]]:
        name = self._server_name(instance) if callable(self._server_name) else self._server_name
        return (instance.host, port, name), lambda: self._connect(instance.host, port, name)

    def _connect(self, host: str, port: int, authority: str | None) -> Subchannel:
        self.require_open()
        target = f"dns:///{join_address(host, port)}"  # or a host named `unix` would be a path
        named = {"grpc.default_authority": authority} if authority else {}
        options = list({**self._channel_options, **named}.items())
        if self._credentials is None:
            return Subchannel(grpc.insecure_channel(target, options, self._compression))
        return Subchannel(
            grpc.secure_channel(target, self._credentials, options, self._compression)
        )

    def _subscribe(self) -> None:
        """Close an instance's channel when it leaves, rather than only at the next call."""
        if self._subscribed_for is self._route.balancer:  # a new watcher has a new balancer
            return
        retire = weakref.WeakMethod(self._retire_removed)  # so that a dropped channel is collected

        def listener(change: Change[Instance]) -> None:
            if method := retire():
                method(change)

        with contextlib.suppress(DiscoveryError):  # the next call tries again
            subscription = self._watch().subscribe(listener)
            self._subscriptions.append(subscription)
            self._subscribed_for = self._route.balancer
            weakref.finalize(self, subscription.close).atexit = False

    def _retire_removed(self, change: Change[Instance]) -> None:
        def places(instances: Mapping[str, Instance]) -> set[tuple[str, int | None]]:
            return {(each.host, self.options.port_of(each)) for each in instances.values()}

        if gone := places(change.removed):
            self._pools.get().retire(lambda key: key[:2] in gone)
        elif len(change.added) == len(change.snapshot):  # the first change lists no removals
            listed = places(change.snapshot)
            self._pools.get().retire(lambda key: key[:2] not in listed)
