"""The backend interface, implemented with the Kubernetes API."""

from collections.abc import Iterator, Sequence

import msgspec

from discovery.backend import (
    Batch,
    Connection,
    Inspection,
    LockView,
    Position,
    Prefix,
    Service,
    Settings,
    Stream,
    Target,
)

from . import slices
from .api import Api, Request
from .leases import Leases
from .services import Services


class _Release(msgspec.Struct, rename="camel"):
    git_version: str


class KubernetesConnection(Connection):
    has_one_revision = True
    proof_batch = 100

    def __init__(self, api: Api, settings: Settings, leases: Leases) -> None:
        self._api = api
        self._services = Services(api, settings.options["namespace"])
        self._leases = leases

    def read(self, target: Target) -> Batch:
        return self._services.read(_name(target))

    def follow_from(self, target: Target, position: Position) -> Stream:
        return self._services.follow(_name(target), position)

    def follow(self, target: Target, revision: int) -> Stream:
        """Follow the lock whose name is the prefix. Services go through `follow_from` instead."""
        assert isinstance(target, Prefix)
        return self._leases.follow(self._api, target.prefix, revision)

    def probe(self, target: Target) -> int:
        return self._services.probe(_name(target))

    def confirm_many(self, held: Sequence[tuple[Target, Position]]) -> list[int | None]:
        return self._services.confirm([(_name(target), at.context) for target, at in held])

    def ping(self) -> None:
        self._api.require_ready()

    def version(self) -> tuple[str, str | None]:
        reply = self._api.send(Request(None, "/version"))
        return self._api.decode(reply.buffer, _Release).git_version, None

    def service_names(self) -> list[str]:
        return self._services.names()

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        found = {name: self._services.read(name).context} if name else self._services.all_slices()
        for each in found.items():
            yield from slices.inspect(*each)

    def open_lock_session(self, ttl: float) -> str:
        return self._leases.open_session(ttl)

    def renew_session(self, session: str) -> None:
        self._leases.renew(self._api, session)

    def close_session(self, session: str) -> None:
        self._leases.close_session(session)

    def view_lock(self, name: str, session: str | None) -> LockView:
        return self._leases.view(self._api, name, session)

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        return self._leases.contend(self._api, name, value, session)

    def leave_lock(self, name: str, session: str) -> bool:
        return self._leases.leave(self._api, name, session)

    def close(self) -> None:
        self._api.close()


def _name(target: Target) -> str:
    assert isinstance(target, Service)
    return target.name
