"""A `grpc.Channel` over all of a service's instances."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import grpc

from discovery import Balancer, Client, ConfigError, Instance
from discovery.toolkit import PerProcess

from .._calls import OnAttempt, Options
from ._instances import Instances
from ._invocation import Invocation, Method
from ._monitor import Monitor
from ._pending import PendingCall

State = grpc.ChannelConnectivity


def channel(
    client: Client,
    service: str,
    *,
    port: str | int | None = None,
    credentials: grpc.ChannelCredentials | None = None,
    server_name: str | Callable[[Instance], str] | None = None,
    balancer: Balancer | None = None,
    key: Callable[[str, Any, Any], str | bytes | None] | None = None,
    idempotent: Collection[str] = (),
    attempts: int = 3,
    max_age: float | None = None,
    options: Sequence[tuple[str, Any]] = (),
    compression: grpc.Compression | None = None,
    on_attempt: OnAttempt | None = None,
) -> grpc.Channel:
    """Return a `grpc.Channel` that balances calls over the instances of `service`.

    It connects to nothing until it is used. A call that could not be sent is retried on another
    instance, up to `attempts` tries in all. The methods named in `idempotent` are also retried
    after UNAVAILABLE. The other options are described in docs/grpc.md.
    """
    checked = Options.of(client, port, attempts, max_age, on_attempt)
    if not isinstance(credentials, grpc.ChannelCredentials | None):
        raise ConfigError("credentials must be like those of grpc.ssl_channel_credentials()")
    names = [idempotent] if isinstance(idempotent, str) else idempotent
    instances = Instances(
        client, service, balancer, checked, credentials, server_name, options or (), compression
    )
    return _Channel(instances, frozenset(name.strip().lstrip("/") for name in names), key)


class _UnaryResponse:
    def __init__(self, method: Method) -> None:
        self._method = method

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _invocation(self._method, arguments, options).run("__call__")

    def with_call(self, *arguments: Any, **options: Any) -> Any:
        return _invocation(self._method, arguments, options).run("with_call")

    def future(self, *arguments: Any, **options: Any) -> Any:
        return PendingCall(_invocation(self._method, arguments, options), "future")


class _StreamResponse:
    def __init__(self, method: Method) -> None:
        self._method = method

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return PendingCall(_invocation(self._method, arguments, options), "__call__")


class _UnaryUnary(_UnaryResponse, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamUnary(_UnaryResponse, grpc.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _UnaryStream(_StreamResponse, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamStream(_StreamResponse, grpc.StreamStreamMultiCallable):  # type: ignore[type-arg]
    pass


def _invocation(method: Method, arguments: tuple[Any, ...], options: dict[str, Any]) -> Invocation:
    if "request_iterator" in options:
        options["request"] = options.pop("request_iterator")
    return Invocation(method, *arguments, **options)


class _Channel(grpc.Channel):
    def __init__(self, instances: Instances, idempotent: frozenset[str], key: Any) -> None:
        self._instances = instances
        self._idempotent = idempotent
        self._key = key
        self._monitors: PerProcess[Monitor] = PerProcess(lambda parent: Monitor(instances))

    def unary_unary(self, *arguments: Any, **options: Any) -> Any:
        return _UnaryUnary(self._method("unary_unary", *arguments, **options))

    def unary_stream(self, *arguments: Any, **options: Any) -> Any:
        return _UnaryStream(self._method("unary_stream", *arguments, **options))

    def stream_unary(self, *arguments: Any, **options: Any) -> Any:
        return _StreamUnary(self._method("stream_unary", *arguments, **options))

    def stream_stream(self, *arguments: Any, **options: Any) -> Any:
        return _StreamStream(self._method("stream_stream", *arguments, **options))

    def subscribe(self, callback: Callable[[State], None], try_to_connect: bool = False) -> None:
        self._monitors.get().add(callback, try_to_connect)

    def unsubscribe(self, callback: Callable[[State], None]) -> None:
        self._monitors.get().remove(callback)

    def close(self) -> None:
        self._instances.close()

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _method(
        self,
        kind: str,
        method: str,
        request_serializer: Any = None,
        response_deserializer: Any = None,
        _registered_method: bool | None = False,
    ) -> Method:
        extra = {"_registered_method": True} if _registered_method else {}
        idempotent = bool(self._idempotent & {method.lstrip("/"), method.rpartition("/")[2]})
        codecs = request_serializer, response_deserializer
        return Method(kind, method, *codecs, extra, idempotent, self._instances, self._key)
