"""Registration with one agent. A method's round trips do not grow with the size of its batch."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from discovery.backend import Drain, Failing, Key, Listing, Record, SessionExpired

from ..transport.http1 import Reply
from . import notes
from .api import Api, Request, prepare
from .rights import READ_RIGHT, write_right
from .services import (
    AgentService,
    DescribedCheck,
    check_id,
    draining_id,
    maintenance_id,
    own_meta,
    own_record,
    service_id,
    with_checks,
)

REAP_AFTER = "1m"  # the shortest DeregisterCriticalServiceAfter that Consul allows
RESTATE_AFTER = 30.0  # seconds. Registering a failing record again delays its removal by Consul.
NEVER = "87600h"

_SERVICES = Request("GET", "/v1/agent/services", READ_RIGHT)
_CHECKS = Request("GET", "/v1/agent/checks", READ_RIGHT)

Checks = Mapping[str, DescribedCheck]


class Agent:
    def __init__(self, api: Api, ttl: float) -> None:
        self._api = api
        self._ttl = ttl
        self._node: str | None = None
        self._reported: dict[Key, tuple[float, str]] = {}
        """For each failing record, when it was last registered, and with which reason."""

    def listings(self, keys: Collection[Key] | None) -> dict[Key, Listing]:
        """Return the agent's listings with these keys, or all of them if `keys` is None."""
        first, second = self._api.send_all([_SERVICES, _CHECKS])
        services = self._api.decode(first, dict[str, AgentService]).values()
        checks = list(self._checks(second).values())
        self._node = checks[0].node if checks else None
        wanted = None if keys is None else set(keys)
        return {
            record.key: _listing(record, own)
            for record, own in with_checks(services, checks)
            if wanted is None or record.key in wanted
        }

    def node_name(self) -> str | None:
        """Return the agent's node name, or None if the agent has no check."""
        # The name is taken from a check, since /v1/agent/self needs a right that we may lack.
        if self._node is None:
            self.listings(())
        return self._node

    def publish(self, writes: Sequence[tuple[Record, Listing | None]]) -> list[bool]:
        """Write each record if the agent still has what it replaces. Say which were written."""
        held = self._unchanged_keys({new.key: old.record if old else None for new, old in writes})
        self._write([(new, old) for new, old in writes if new.key in held])
        for key in held:
            self._reported.pop(key, None)
        # A new check starts critical, and an old one keeps its status.
        if not all(self.heartbeat(held)):
            raise SessionExpired(f"{self._api.name} has lost a new record, and may have restarted")
        return [new.key in held for new, _ in writes]

    def report_failing(self, failing: Sequence[Failing]) -> list[Record]:
        """Keep the records' checks critical, with the reason as their output.

        Return the records that were written because the agent did not yet have them as failing.
        """
        moment = time.monotonic()
        self._reported = {k: v for k, v in self._reported.items() if moment - v[0] < RESTATE_AFTER}
        changed = [each for each in failing if not _is_reported(each)]
        due = [each for each in failing if each in changed or each.record.key not in self._reported]
        held = self._unchanged_keys({new.key: old.record if old else None for new, _, old in due})
        reasons = {e.record.key: self._reported[e.record.key][1] for e in failing if e not in due}
        due = [each for each in due if each.record.key in held]
        reasons |= {record.key: _as_output(reason) for record, reason, _ in due}
        self._write([(new, old) for new, _, old in changed if new.key in held])
        replies = self._api.send_all([_heartbeat(*each) for each in reasons.items()])
        if not all(map(self._was_known, replies, reasons)):
            raise SessionExpired(f"{self._api.name} has lost a record, and may have restarted")
        # Register again: if only a check's output changes, the agent takes minutes to pass it on.
        self._register([(new, reasons[new.key]) for new, _, _ in due])
        self._reported |= {new.key: (moment, reasons[new.key]) for new, _, _ in due}
        return [new for new, _, _ in changed if new.key in held]

    def set_drain(self, record: Record, drain: Drain | None) -> None:
        """Put the record into maintenance mode for an operator, or end that if `drain` is None.

        Consul ignores a new reason while maintenance is on. So if the instance is draining itself,
        any maintenance that it has started is ended first.
        """
        off = [_maintenance(record, None)] if record.instance.draining or not drain else []
        on = [_maintenance(record, notes.maintenance_reason(drain))] if drain else []
        self._api.send_all(off + on)

    def heartbeat(self, keys: Sequence[Key]) -> list[bool]:
        replies = self._api.send_all([_heartbeat(key) for key in keys])
        return [self._was_known(reply, key) for reply, key in zip(replies, keys, strict=True)]

    def withdraw(self, records: Mapping[Key, Record | None]) -> list[Key]:
        """Remove the records that the agent still has unchanged, and return their keys."""
        held = self._unchanged_keys(records)
        self._api.send_all([_agent(key).service.deregister(service_id(key)) for key in held])
        return held

    def _write(self, writes: Sequence[tuple[Record, Listing | None]]) -> None:
        """Register the records, after adjusting the checks of the records that they replace."""
        # A pipeline continues after a failed request, so each step has a round trip of its own.
        pairs = [(new, old.record if old else None) for new, old in writes]
        plain = all(
            old.alive and not (old.record and old.record.instance.draining)
            for _, old in writes
            if old
        )
        checks = {} if plain else self._checks(self._api.send_all([_CHECKS])[0])
        self._api.send_all([each for new, old in pairs if old for each in _first(new, old, checks)])
        self._register([(new, None) for new, _ in pairs])

    def _register(self, records: Sequence[tuple[Record, str | None]]) -> None:
        """Register each record with its failure reason, if any, and restore an operator's drain."""
        requests = [self._registration(record, failure) for record, failure in records]
        drains = {record: record.drain for record, _ in records if record.drain}
        if not drains:
            self._api.send_all(requests)
            return
        # Maintenance ends when a record is removed, which may have happened a moment ago. Such a
        # record has a new heartbeat check, unlike one that an operator has just undrained.
        checks = self._checks(self._api.send_all([*requests, _CHECKS])[-1])
        self._api.send_all(
            [
                _maintenance(record, notes.maintenance_reason(drain))
                for record, drain in drains.items()
                if _is_new(checks.get(check_id(record.key)))
                and maintenance_id(record.key) not in checks
            ]
        )

    def _checks(self, reply: Reply) -> Checks:
        return self._api.decode(reply, dict[str, DescribedCheck])

    def _registration(self, record: Record, failure: str | None) -> Request:
        instance = record.instance
        draining = {  # a new check is critical, so that DNS and other clients avoid it too
            "CheckID": draining_id(record.key),
            "Name": "discovery draining",
            "Notes": notes.DRAINING,
            "TTL": NEVER,
        }
        # Without replace-existing-checks, which would end an operator's maintenance mode.
        request: Request = _agent(record.key).service.register(
            instance.name,
            service_id=service_id(record.key),
            address=instance.host,
            port=instance.port,
            tags=list(instance.tags),
            meta={**instance.meta, **own_meta(record)},
            weights={"Passing": instance.weight, "Warning": instance.weight},
            check={
                "CheckID": check_id(record.key),
                "Name": "discovery heartbeat",
                "Notes": notes.heartbeat_notes(record, failure),
                "TTL": f"{self._ttl:.3f}s",
                "DeregisterCriticalServiceAfter": REAP_AFTER,
            },
            extra_checks=[draining] if instance.draining else None,
        )
        return request._replace(expected=(200,))

    def _was_known(self, heartbeat: Reply, key: Key) -> bool:
        if heartbeat.code == 500:  # for a lost check, older agents answer 500 and current ones 404
            body = heartbeat.body
            if b"does not have associated TTL" not in body and b"Unknown" not in body:
                raise self._api.refusal(heartbeat, write_right(key))
        return heartbeat.code == 200

    def _unchanged_keys(self, records: Mapping[Key, Record | None]) -> list[Key]:
        """Return the keys for which the agent still has the given record. None means no record.

        An agent has no compare-and-swap. Looking again keeps the race as short as it can be.
        """
        replies = self._api.send_all(
            [Request("GET", f"/v1/agent/service/{service_id(key)}", READ_RIGHT) for key in records]
        )
        held = (
            own_record(self._api.decode(reply, AgentService)) if reply.code == 200 else None
            for reply in replies
        )
        return [key for key, record in zip(records, held, strict=True) if record == records[key]]


def _listing(record: Record, checks: Checks) -> Listing:
    key = record.key
    beat, drain = checks.get(check_id(key)), _drain_of(record, checks)
    knows = notes.knows_of_a_drain(beat) == bool(drain) if beat and beat.notes else None
    passing = beat is not None and beat.status == "passing"
    # A new heartbeat check means that the write broke off, since its first status is set last,
    # after any maintenance. An agent may be set to discard output, so the notes are read too.
    partial = _is_new(beat) and not (beat and notes.failure_in(beat))
    if record.instance.draining:
        alive = passing and not checks.keys().isdisjoint([maintenance_id(key), draining_id(key)])
    else:  # an earlier release leaves the draining check behind when it takes a record over
        alive = passing and draining_id(key) not in checks
    return Listing(attrs.evolve(record, drain=drain, acknowledged=knows), alive, partial=partial)


def _drain_of(record: Record, checks: Checks) -> Drain | None:
    """Return the operator's drain of the record, if there is one."""
    # Maintenance may not be an operator's: up to release 0.2.0, instances drained themselves by it.
    key = record.key
    own = record.instance.draining and draining_id(key) not in checks
    return notes.drain_in(checks.get(maintenance_id(key)), checks.get(check_id(key)), own=own)


def _is_new(heartbeat: DescribedCheck | None) -> bool:
    return heartbeat is None or not (heartbeat.status == "passing" or heartbeat.output)


def _first(new: Record, old: Record, checks: Checks) -> Iterator[Request]:
    """Yield the requests that must be sent before `new` replaces `old`.

    `checks` may be empty if `old` is alive and is not draining itself.
    """
    key = new.key
    if draining_id(key) in checks and not new.instance.draining:
        yield _agent(key).check.deregister(draining_id(key))
    is_own = maintenance_id(key) in checks and not _drain_of(old, checks)
    if is_own or (old.drain and not new.drain):
        yield _maintenance(new, None)
    # Start maintenance first. A live record whose notes mention a drain, but which is not in
    # maintenance, would look as if an operator had undrained it.
    if new.drain and not old.drain:
        yield _maintenance(new, notes.maintenance_reason(new.drain))


def _is_reported(failing: Failing) -> bool:
    new, _, old = failing
    if old is None or old.record is None or old.alive or old.partial:
        return False
    return old.record == new and old.record.drain == new.drain and bool(old.record.acknowledged)


def _as_output(reason: str) -> str:
    return reason.encode(errors="backslashreplace").decode()[: notes.MAX_REASON]


def _agent(key: Key) -> Any:
    return prepare(write_right(key)).agent


def _maintenance(record: Record, reason: str | None) -> Request:
    """Build the request that begins maintenance mode, or ends it if `reason` is None."""
    services = _agent(record.key).service
    enable = "false" if reason is None else "true"
    request: Request = services.maintenance(service_id(record.key), enable, reason=reason)
    return request


def _heartbeat(key: Key, failure: str | None = None) -> Request:
    # A passing check gets no output: output is part of the catalog, so a change wakes watchers.
    checks, id = _agent(key).check, check_id(key)
    request: Request = checks.ttl_fail(id, failure) if failure else checks.ttl_pass(id)
    return request._replace(expected=(200, 404, 500))
