"""Telling denied from empty. Consul gives an empty reply to a token that lacks the right."""

import msgspec

from discovery.backend import AccessDenied, Entry, Key, Malformed

from ..transport.http1 import Reply
from .api import CONSISTENT, Api

READ_RIGHT = "service:write on its services, and node:read"  # to read one's own registrations


def write_right(key: Key) -> str:
    return f"service:write on {key[0]!r}"


def is_filtered(reply: Reply) -> bool:
    return reply.headers.get("x-consul-results-filtered-by-acls") == "true"


def hidden_entry(right: str) -> Entry:
    """Stands for whatever ACLs have filtered out of a reply, so that it counts as skipped."""
    reason = f"Consul's ACLs hide some of the instances or keys. The token needs {right}."
    return Entry("hidden by ACLs", Malformed(reason))


def require_service(api: Api, name: str) -> None:
    if api.has_acls():
        # This endpoint answers a denial with 403. Its 429 and 503 only report instances' health.
        path = f"/v1/agent/health/service/name/{name}"
        api.request("GET", path, right=f"service:read on {name!r}", expected=(200, 404, 429, 503))


def require_nodes(api: Api) -> None:
    # Without ACLs, an empty list of nodes only means that the cluster has just started.
    if api.has_acls():
        params = [CONSISTENT, *api.datacenter]
        if not api.get("/v1/catalog/nodes", list[msgspec.Raw], params, right="node:read"):
            raise AccessDenied(f"{api.name} shows this token no node. The token needs node:read.")


def require_prefix(api: Api, prefix: str) -> None:
    if api.has_acls():  # unlike a listing, a denied read of one key gets a 403
        right = f"key:read on the prefix {prefix!r}"
        api.request("GET", f"/v1/kv/{prefix}discovery-ping", api.datacenter, right=right)
