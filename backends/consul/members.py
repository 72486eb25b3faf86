"""Consul's servers: the catalog's `consul` service, Raft's peers, and the leader."""

import msgspec

from discovery import Member
from discovery.backend import Roster, Unavailable
from discovery.toolkit import join_address

from .api import CONSISTENT, NO_RIGHT, STALE, Api
from .services import Health

_RIGHT = "service:read on 'consul', and node:read"
_ALIVE, _LEFT = 1, 3


class _Gossip(msgspec.Struct, rename="pascal"):
    name: str
    addr: str
    status: int
    tags: dict[str, str]


class MemberPoller:
    def __init__(self) -> None:
        self._unlisted: set[str] | None = None

    def poll(self, api: Api) -> Roster:
        if not _leader(api):
            return Roster(_by_gossip(api), None)
        reply = api.request("GET", "/v1/health/service/consul", [CONSISTENT], right=_RIGHT)
        peers = set(api.get("/v1/status/peers", list[str], right=_RIGHT))
        leader = _leader(api)
        if not leader:
            raise Unavailable(f"{api.name} has just lost its leader")
        members = []
        for server in api.decode(reply, list[Health]):
            node = server.node
            address = join_address(node.address, server.service.port)
            serf = [check.status for check in server.checks or () if check.check_id == "serfHealth"]
            healthy = serf == ["passing"] if serf else None
            members.append(_member(node.id or node.node, node.node, address, leader, healthy))
        # A peer that the catalog does not show is hidden by ACLs, unless it is just joining.
        unlisted = peers - {member.urls[0] for member in members}
        hidden = unlisted if self._unlisted is None else unlisted & self._unlisted
        self._unlisted = unlisted
        members += [_member(address, address, address, leader, None) for address in hidden]
        return Roster(members, api.index(reply))


def server_names(api: Api) -> frozenset[str] | None:
    """Identify the cluster by its servers, since it has no id and most are called dc1."""
    params = [STALE, *api.datacenter]
    # An agent that cannot reach another datacenter still serves sessions and registrations.
    expected = (200, 500) if api.datacenter else (200,)
    reply = api.request("GET", "/v1/status/peers", params, right=NO_RIGHT, expected=expected)
    if reply.code != 200:
        return None
    if not (peers := api.decode(reply, list[str])):
        raise Unavailable(f"{api.name} has not joined a cluster yet")
    return frozenset(f"the cluster of the Consul server {peer}" for peer in peers)


def _leader(api: Api) -> str:
    # With `stale`, a server says what it knows instead of waiting for a leader to ask.
    return api.get("/v1/status/leader", str, [STALE], right=_RIGHT)


def _by_gossip(api: Api) -> list[Member]:
    """List the servers from gossip, which continues when no leader updates the catalog."""
    members = [
        _member(
            node.tags.get("id", node.name),
            node.name,
            join_address(node.addr, int(node.tags.get("port", 0))),
            "",
            node.status == _ALIVE,
        )
        for node in api.get("/v1/agent/members", list[_Gossip], right=_RIGHT)
        if node.tags.get("role") == "consul" and node.status != _LEFT
    ]
    if members:
        return members
    peers = api.get("/v1/status/peers", list[str], [STALE], right=_RIGHT)
    return [_member(address, address, address, "", None) for address in peers]


def _member(id: str, name: str, address: str, leader: str, healthy: bool | None) -> Member:
    return Member(id, name, (address,), address == leader, healthy, peer_urls=(address,))
