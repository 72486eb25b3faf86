"""Registration with one agent. Each method takes a fixed few round trips, for any batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from discovery.backend import Key, Listing, Record, SessionExpired

from .api import Api, Request, prepare
from .maintenance import DRAINING, OperatorMaintenance
from .rights import READ_RIGHT, write_right
from .services import (
    MAINTENANCE,
    AgentService,
    LocalCheck,
    check_id,
    own_meta,
    own_record,
    service_id,
    with_checks,
)
from .wire import Reply

REAP_AFTER = "1m"  # the least that Consul allows


class Agent:
    def __init__(self, api: Api, ttl: float, maintenance: OperatorMaintenance) -> None:
        self._api = api
        self._ttl = ttl
        self._maintenance = maintenance
        self._node: str | None = None

    def listings(self, keys: Collection[Key] | None) -> dict[Key, Listing]:
        """Those with these keys, or all."""
        paths = "/v1/agent/services", "/v1/agent/checks"
        first, second = self._api.send_all([Request("GET", path, READ_RIGHT) for path in paths])
        services = self._api.decode(first, dict[str, AgentService]).values()
        checks = list(self._api.decode(second, dict[str, LocalCheck]).values())
        self._node = checks[0].node if checks else None
        wanted, listings = None if keys is None else set(keys), {}
        for record, own in with_checks(services, checks):
            if wanted is None or record.key in wanted:
                drain = next((own[id] for id in own if id.startswith(MAINTENANCE)), None)
                beat = own.get(check_id(record.key))
                passing = beat is not None and beat.status == "passing"
                as_declared = drain is not None or not record.instance.draining
                listings[record.key] = Listing(record, passing and as_declared)
                if wanted:
                    self._maintenance.note(record, drain, passing=passing)
        return listings

    def node_name(self) -> str | None:
        """It is taken from a check, because /v1/agent/self needs a right that we may lack."""
        if self._node is None:
            self.listings(())
        return self._node

    def publish(self, writes: Sequence[tuple[Record, Listing | None]]) -> list[bool]:
        """Write each record where the agent still has what it is to replace.

        A pipeline goes on after a failure, so what depends on a request is sent only after it.
        """
        held = self._holding({new.key: old.record if old else None for new, old in writes})
        due = [(new, old) for new, old in writes if new.key in held]
        self._api.send_all(
            [_maintenance(new, None) for new, old in due if self._undrains(new, old)]
        )
        self._api.send_all([each for new, old in due for each in self._registration(new, old)])
        # A new check starts critical, and an old one keeps its status.
        if not all(self.heartbeat(held)):
            raise SessionExpired(f"{self._api.name} has lost a check that it has just been given")
        return [new.key in held for new, _ in writes]

    def heartbeat(self, keys: Sequence[Key]) -> list[bool]:
        replies = self._api.send_all([_heartbeat(key) for key in keys])
        return [self._was_known(reply, key) for reply, key in zip(replies, keys, strict=True)]

    def withdraw(self, records: Mapping[Key, Record | None]) -> list[Key]:
        """Remove those that the agent still has, and return their keys."""
        held = self._holding(records)
        self._api.send_all([_agent(key).service.deregister(service_id(key)) for key in held])
        return held

    def _undrains(self, new: Record, old: Listing | None) -> bool:
        drained = old is not None and old.record is not None and old.record.instance.draining
        return drained and not new.instance.draining and self._maintenance.reason(new.key) is None

    def _registration(self, record: Record, old: Listing | None) -> list[Request]:
        instance, id, services = record.instance, service_id(record.key), _agent(record.key).service
        # Without replace-existing-checks, which would end an operator's maintenance mode.
        register = services.register(
            instance.name,
            service_id=id,
            address=instance.host,
            port=instance.port,
            tags=list(instance.tags),
            meta={**instance.meta, **own_meta(record)},
            weights={"Passing": instance.weight, "Warning": instance.weight},
            check={
                "CheckID": check_id(record.key),
                "Name": "discovery heartbeat",
                "TTL": f"{self._ttl:.3f}s",
                "DeregisterCriticalServiceAfter": REAP_AFTER,
            },
        )
        requests, reason = (
            [register._replace(expected=(200,))],
            self._maintenance.reason(record.key),
        )
        if reason is not None and not (old and old.alive):
            requests.append(_maintenance(record, reason))
        elif instance.draining:  # so that DNS and other clients avoid it too
            requests.append(_maintenance(record, DRAINING))
        return requests

    def _was_known(self, heartbeat: Reply, key: Key) -> bool:
        if heartbeat.code == 500:  # older agents answer so for a lost check, current ones with 404
            body = heartbeat.body
            if b"does not have associated TTL" not in body and b"Unknown" not in body:
                raise self._api.refusal(heartbeat, write_right(key))
        return heartbeat.code == 200

    def _holding(self, records: Mapping[Key, Record | None]) -> list[Key]:
        """An agent has no compare-and-swap. Looking again keeps the race as short as it can be."""
        replies = self._api.send_all(
            [Request("GET", f"/v1/agent/service/{service_id(key)}", READ_RIGHT) for key in records]
        )
        held = (
            own_record(self._api.decode(reply, AgentService)) if reply.code == 200 else None
            for reply in replies
        )
        return [key for key, record in zip(records, held, strict=True) if record == records[key]]


def _agent(key: Key) -> Any:
    return prepare(write_right(key)).agent


def _maintenance(record: Record, reason: str | None) -> Request:
    """Begin it, or with None end it."""
    services, enable = _agent(record.key).service, "false" if reason is None else "true"
    request: Request = services.maintenance(service_id(record.key), enable, reason=reason)
    return request


def _heartbeat(key: Key) -> Request:
    # No note: a check's output is part of the catalog, and changing it wakes watchers.
    request: Request = _agent(key).check.ttl_pass(check_id(key))
    return request._replace(expected=(200, 404, 500))
