"""Reading the catalog for an operator, who also wants what watchers leave out."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from discovery.backend import AccessDenied, ConfigError, Entry, Inspection, Malformed

from . import limits, notes, rights
from .api import CONSISTENT, Api, Request
from .services import (
    MAINTENANCE,
    META_PREFIX,
    AgentService,
    DescribedCheck,
    Node,
    is_critical,
    to_entry,
)

log = logging.getLogger("discovery")

SERVICES_AT_ONCE = 16


class _Health(msgspec.Struct, rename="pascal", gc=False):
    node: Node
    service: AgentService
    checks: list[DescribedCheck] | None = None


_decode = msgspec.json.Decoder(_Health).decode


def service_names(api: Api) -> list[str]:
    right, params = "service:read", [CONSISTENT, *api.datacenter]
    (reply,) = api.send_all(
        [Request("GET", "/v1/catalog/services", right, params, may_be_long=True)]
    )
    api.index(reply)
    # Consul lists each spelling, but takes those that differ only in case for one service.
    names = list(
        {name.lower(): name for name in sorted(api.decode(reply, dict[str, Any]))}.values()
    )
    # The default namespace and partition always have the service `consul`.
    if not names and (rights.is_filtered(reply) if api.tenancy else api.has_acls()):
        raise AccessDenied(f"{api.name} shows this token no service. The token needs {right}.")
    if rights.is_filtered(reply):
        log.warning(
            "%s hides some services from this token, which lacks %s on them", api.name, right
        )
    return names


def inspect(api: Api, names: Sequence[str]) -> Iterator[Inspection]:
    """Inspect the services' records. Consul needs a request per service, so they are pipelined."""
    right = "service:read and node:read"
    params = [CONSISTENT, *api.datacenter]
    addressable = []
    for name in names:
        try:
            limits.check_service(name)
            addressable.append(name)
        except ConfigError as error:
            yield Inspection.of(name, Entry("all", Malformed(str(error))))
    for start in range(0, len(addressable), SERVICES_AT_ONCE):
        some = addressable[start : start + SERVICES_AT_ONCE]
        paths = (f"/v1/health/service/{name}" for name in some)
        replies = api.send_all([Request("GET", p, right, params, may_be_long=True) for p in paths])
        for name, reply in zip(some, replies, strict=True):
            api.index(reply)
            if not (elements := api.decode(reply, list[msgspec.Raw])):
                rights.require_service(api, name)
                rights.require_nodes(api)
            if rights.is_filtered(reply):
                yield Inspection.of(name, rights.hidden_entry(right))
            yield from _service(name, elements)


def _service(name: str, elements: list[msgspec.Raw]) -> list[Inspection]:
    """Inspect one service. Of a record on several nodes, keep the copy that watchers prefer."""
    best: dict[str, tuple[tuple[int, ...], Inspection]] = {}
    for number, raw in enumerate(elements):
        try:
            rank, found = _instance(name, _decode(raw))
        except (msgspec.DecodeError, UnicodeError) as error:
            unreadable = Entry(f"unreadable-{number}", Malformed(str(error)))
            rank, found = (), Inspection.of(name, unreadable)
        if found.key not in best or best[found.key][0] < rank:
            best[found.key] = rank, found
    return [found for _, found in best.values()]


def _instance(name: str, health: _Health) -> tuple[tuple[int, ...], Inspection]:
    checks = health.checks or ()
    failing = [check for check in checks if check.status != "passing" and is_critical([check])]
    read = to_entry(health.node, health.service, [c for c in checks if c not in failing])
    assert read.entry
    found = Inspection.of(name, read.entry)
    if read.incarnation:
        found = found._replace(agent=f"{health.node.node} ({health.node.address})")
    if found.condition == "draining" or (failing and found.instance):
        own = META_PREFIX + "draining" in (health.service.meta or {})
        reasons = [_failure(check, health.node) for check in failing]
        for check in checks:
            if check.check_id.startswith(MAINTENANCE) and (
                drain := notes.drain_in(check, None, own=own)
            ):
                reasons.append(str(drain) if check.service_id else f"its node is {drain}")
        condition = "failing" if failing else found.condition
        found = found._replace(condition=condition, reason="; ".join(reasons) or found.reason)
    return (not failing, *read.rank), found


def _failure(check: DescribedCheck, node: Node) -> str:
    output = check.output.strip() or notes.failure_in(check) or "no output"
    return (
        f"the check {(check.name or check.check_id)!r} on {node.node} is {check.status}: {output}"
    )
