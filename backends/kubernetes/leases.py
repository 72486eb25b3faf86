"""Locks that are compatible with client-go: a Lease names its holder, who keeps rewriting it.

The server never expires a Lease. A rival takes one over once it has not changed for its duration,
by the rival's own clock. Every write names the version that it replaces, so only one of several
concurrent writes succeeds.
"""

import contextlib
import email.utils
import functools
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

import msgspec

from discovery.backend import (
    AccessDenied,
    Batch,
    HistoryGone,
    Holder,
    LockView,
    Prefix,
    SessionExpired,
    Stream,
    Unavailable,
)

from ..transport.http1 import Reply
from .api import Api, Request, Resource, Status
from .names import lease_name
from .watch import Event, Watch

MAX_REMEMBERED = 4096
MAX_RACES = 3
# The most seconds that a waiter stays past its timeout for a Lease that looks abandoned. It is the
# longest duration that this library gives a Lease.
MAX_OVERTIME = 61.0
OURS = {"app.kubernetes.io/managed-by": "discovery-watch"}
_IDENTITY = re.compile(r"(.*)_(v1-[0-9a-f]{32})", re.DOTALL)  # the value, and the session


class _Write(msgspec.Struct):
    time: datetime | None = None


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    uid: str
    resource_version: int
    labels: dict[str, str] = {}
    finalizers: list[str] = []
    managed_fields: list[_Write] = []


class _Spec(msgspec.Struct, rename="camel"):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: datetime | None = None
    renew_time: datetime | None = None
    lease_transitions: int = 0


class _Fields(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Lease(NamedTuple):
    metadata: _Metadata
    spec: _Spec
    document: dict[str, Any]
    """The whole object, so that a write keeps the fields that others have put there."""
    expires_at: float
    looks_dead: bool

    @property
    def holder(self) -> Holder | None:
        """The holder, if any. Its fencing token is the version at which it first sees itself."""
        if not (identity := self.spec.holder_identity):
            return None
        ours = _IDENTITY.fullmatch(identity)
        value, session = ours.groups() if ours else (identity, "foreign")
        return Holder(session, self.metadata.resource_version, value.encode())

    def is_held_by(self, session: str | None) -> bool:
        return self.holder is not None and self.holder.session == session


class Leases:
    """A client's locks, on any of its connections. A session is only a locally generated name."""

    def __init__(self, namespace: str) -> None:
        verbs = "get, watch, create, update and delete"
        self._resource = Resource("coordination.k8s.io", "leases", verbs, namespace)
        self._duration = 0
        self._held: dict[str, Lease] = {}  # by session, as it was last seen
        self._first_seen = functools.lru_cache(MAX_REMEMBERED)(lambda *state: time.monotonic())

    def open_session(self, ttl: float) -> str:
        # Add a second, because client-go does not notice a renewal within the same second.
        self._duration = math.ceil(ttl) + 1
        return f"v1-{secrets.token_hex(16)}"

    def close_session(self, session: str) -> None:
        self._held.pop(session, None)

    def view(self, api: Api, name: str, session: str | None) -> LockView:
        return self._view(name, self._get(api, lease_name(name)), session)

    def contend(self, api: Api, name: str, value: bytes, session: str) -> LockView:
        lease = self._get(api, lease_name(name))
        if (view := self._view(name, lease, session)).holder:
            return view
        now = _now()
        spec = {
            "holderIdentity": f"{value.decode()}_{session}",
            "leaseDurationSeconds": self._duration,
            "acquireTime": now,
            "renewTime": now,
            "leaseTransitions": lease.spec.lease_transitions + 1 if lease else 0,
        }
        if won := self._update(api, lease, spec) if lease else self._create(api, name, spec):
            return self._view(name, won, session)
        return self.view(api, name, session)._replace(retry_after=0.0)

    def renew(self, api: Api, session: str) -> None:
        """Renew the session's Lease. A session that is only waiting has nothing to renew."""

        def write(lease: Lease) -> Lease | None:
            return self._update(api, lease, {"renewTime": _now()})

        if (lease := self._held.get(session)) and not self._as_holder(api, lease, session, write):
            raise SessionExpired(f"the Lease {lease.metadata.name!r} was deleted or taken over")

    def leave(self, api: Api, name: str, session: str) -> bool:
        lease = self._held.pop(session, None) or self._get(api, lease_name(name))
        return self._as_holder(api, lease, session, functools.partial(self._release, api))

    def follow(self, api: Api, name: str, version: int) -> Stream:
        params = {"fieldSelector": f"metadata.name={lease_name(name)}"}
        params |= {"resourceVersion": str(version)} if version else {}
        return _LeaseWatch(api, Request(self._resource, params=params), Event[_Fields])

    def _view(self, name: str, lease: Lease | None, session: str | None) -> LockView:
        version = lease.metadata.resource_version if lease else 0
        view = LockView(None, version, Prefix(name), Prefix(name))
        if lease and session and lease.is_held_by(session):
            self._held[session] = lease
            return view._replace(holder=lease.holder)
        if lease and lease.holder and (left := lease.expires_at - time.monotonic()) > 0:
            is_abandoned = lease.looks_dead and left <= MAX_OVERTIME
            return view._replace(holder=lease.holder, retry_after=left, is_abandoned=is_abandoned)
        return view

    def _as_holder(
        self, api: Api, lease: Lease | None, session: str, write: Callable[[Lease], object]
    ) -> bool:
        """Call `write` if the session still holds the Lease, and return whether it held it.

        `write` returns a false value if the Lease has changed, and is then retried on a fresh read.
        """
        for _ in range(MAX_RACES):
            if not (lease and lease.is_held_by(session)):
                return False
            if write(lease):
                return True
            lease = self._get(api, lease.metadata.name)
        raise Unavailable(f"another program keeps changing the Lease of a lock on {api.name}")

    def _get(self, api: Api, name: str) -> Lease | None:
        return self._send(api, Request(self._resource, name, expected=(200, 404)))

    def _create(self, api: Api, name: str, spec: dict[str, Any]) -> Lease | None:
        notes = {"discovery-watch/lock": name}
        body = {"metadata": {"name": lease_name(name), "labels": OURS, "annotations": notes}}
        request = Request(self._resource, method="POST", body=body | {"spec": spec})
        return self._send(api, request._replace(expected=(201, 409)))

    def _update(self, api: Api, lease: Lease, spec: dict[str, Any]) -> Lease | None:
        """Write these fields of the Lease's spec. Return None if it has changed or was deleted."""
        # The document includes the Lease's uid, without which the PUT would recreate a deleted one.
        body = lease.document | {"spec": lease.document.get("spec", {}) | spec}
        request = Request(self._resource, lease.metadata.name, method="PUT", body=body)
        return self._send(api, request._replace(expected=(200, 404, 409)))

    def _release(self, api: Api, lease: Lease) -> object:
        """Release the Lease. One that this library made is deleted, so that they do not pile up."""
        metadata = lease.metadata
        if OURS.items() <= metadata.labels.items() and not metadata.finalizers:
            unchanged = {"uid": metadata.uid, "resourceVersion": str(metadata.resource_version)}
            request = Request(self._resource, metadata.name, method="DELETE")
            request = request._replace(body={"preconditions": unchanged}, expected=(200, 404, 409))
            with contextlib.suppress(AccessDenied):  # client-go's usual Role does not allow it
                return api.send(request).code == 200
        return self._update(api, lease, {"holderIdentity": "", "leaseDurationSeconds": 1})

    def _send(self, api: Api, request: Request) -> Lease | None:
        if (reply := api.send(request)).code in (404, 409):
            api.decode(reply.buffer, Status)  # a proxy's 404 says nothing about the Lease
            return None
        found = api.decode(reply.buffer, _Fields)
        metadata, spec = found.metadata, found.spec
        seen_at = self._first_seen(metadata.uid, metadata.resource_version, spec.renew_time)
        expires_at = seen_at + spec.lease_duration_seconds
        document = api.decode(reply.buffer, dict[str, Any])
        return Lease(metadata, spec, document, expires_at, _looks_dead(found, reply))


def _looks_dead(lease: _Fields, reply: Reply) -> bool:
    """Whether the Lease has gone unwritten for its whole duration, by the server's wall clock."""
    # That clock can be wrong, so the result only decides whether a waiter stays to find out.
    written = [each.time.timestamp() for each in lease.metadata.managed_fields if each.time]
    date = email.utils.parsedate_tz(reply.headers.get("date", ""))
    if not (written and date):
        return False
    age = email.utils.mktime_tz(date) - max(written)
    return age > lease.spec.lease_duration_seconds + 1  # both times are in whole seconds


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class _LeaseWatch(Watch[_Fields]):
    """A watch on a Lease that wakes a waiter when the holder changes, but not for renewals."""

    def batches(self) -> Iterator[Batch]:
        try:
            while event := self.next_event(self._ends_at):
                spec = event.object.spec
                is_renewal = spec.holder_identity and spec.renew_time != spec.acquire_time
                if event.type != "MODIFIED" or not is_renewal:
                    yield Batch(event.object.metadata.resource_version, [])
        except HistoryGone:  # the Lease is long unchanged, so a new watch would fail the same way
            self._closed.wait(min(3600, self._ends_at - time.monotonic()))
