"""etcd's members. MemberList includes dead ones and names no leader, so each member is asked."""

import collections
import contextlib
import enum
import threading
from typing import Any

from discovery import DiscoveryError, Member
from discovery.backend import (
    AccessDenied,
    ConfigError,
    Endpoint,
    Roster,
    Unavailable,
    parse_endpoints,
)

from ..transport.deadline import Deadline
from .channel import Channel, Pending
from .errors import NoLeader, is_bad_token
from .messages import etcdrpc

MISSES_FOR_DEAD = 2  # so that one slow answer does not mark a member as dead
TURN = 0.02  # seconds for which one member is waited for, before the next has its turn


class Answer(enum.Enum):
    HEALTHY = enum.auto()
    LEADERLESS = enum.auto()
    SILENT = enum.auto()
    UNKNOWN = enum.auto()


class MemberPoller:
    """Polls the members. `misses` counts each one's unanswered polls, and outlives a failover."""

    def __init__(self, channel: Channel, misses: dict[int, int]) -> None:
        self._channel = channel
        self._misses = misses
        self._lock = threading.Lock()
        self._channels: dict[Endpoint, Channel] = {}
        self._closed = False

    def poll(self, timeout: float) -> Roster:
        answers = self._ask_all(self._list(timeout).members, timeout)
        # The leader and the list are read last, so that a wait for a frozen member does not
        # make them out of date.
        revision = self._quorum_revision(timeout)
        leader = 0 if revision is None else self._leader(timeout)
        listed = self._list(timeout)
        members = []
        for each in listed.members:
            answer = answers.get(each.ID, Answer.UNKNOWN if each.clientURLs else Answer.SILENT)
            if each.ID in (leader, listed.header.member_id):
                answer = Answer.HEALTHY
            elif answer is Answer.LEADERLESS:  # unhealthy only if the others have a leader
                answer = Answer.HEALTHY if revision is None else Answer.SILENT
            members.append(
                Member(
                    f"{each.ID:x}",
                    each.name,
                    tuple(each.clientURLs),
                    is_leader=None if leader is None else leader == each.ID,
                    healthy=self._healthy(each.ID, answer),
                    peer_urls=tuple(each.peerURLs),
                )
            )
        return Roster(members, None if leader == 0 else revision)

    def close(self) -> None:
        self._closed = True
        self._keep_channels(set())

    def _list(self, timeout: float) -> Any:
        request, right = etcdrpc.MemberListRequest(), "the right to list members (root)"
        return self._channel.call(
            "Cluster/MemberList", request, right, timeout=timeout, needs_leader=False
        )

    def _quorum_revision(self, timeout: float) -> int | None:
        """Return the revision from a quorum, or None if the member has no leader."""
        # A member without a quorum still answers MemberList and Status, so neither proves one.
        try:
            return self._channel.ping(timeout)
        except NoLeader:
            return None

    def _leader(self, timeout: float) -> int | None:
        request = etcdrpc.StatusRequest()
        try:
            return int(self._channel.call("Maintenance/Status", request, timeout=timeout).leader)
        except AccessDenied:
            return None

    def _ask_all(self, members: Any, timeout: float) -> dict[int, Answer]:
        """Ask all members for their status at once, so frozen ones together cost one timeout."""
        addresses = {each.ID: _endpoint(each.clientURLs) for each in members if each.clientURLs}
        channels = self._keep_channels({each for each in addresses.values() if each})
        users, request = collections.Counter(addresses.values()), etcdrpc.StatusRequest()
        deadline, answers = Deadline(timeout), {}
        with contextlib.ExitStack() as stack:
            asking = {
                id: stack.enter_context(channels[address].ask("Maintenance/Status", request))
                for id, address in addresses.items()
                if address
            }
            while asking:
                for id, pending in list(asking.items()):
                    if pending.wait(min(TURN, deadline.left)) or not deadline.left:
                        shared = users[addresses[id]] > 1
                        answers[id] = _answer(id, asking.pop(id), deadline, shared=shared)
        return answers

    def _healthy(self, id: int, answer: Answer) -> bool | None:
        if answer is Answer.UNKNOWN:
            return None
        misses = 0 if answer is Answer.HEALTHY else self._misses.get(id, MISSES_FOR_DEAD) + 1
        self._misses[id] = misses
        return misses < MISSES_FOR_DEAD

    def _keep_channels(self, wanted: set[Endpoint]) -> dict[Endpoint, Channel]:
        with self._lock:
            if wanted and self._closed:
                raise Unavailable(f"the connection to etcd at {self._channel.endpoint} is closed")
            for endpoint in self._channels.keys() - wanted:
                self._channels.pop(endpoint).close()
            for endpoint in wanted - self._channels.keys():
                self._channels[endpoint] = self._channel.to_member(endpoint)
            return dict(self._channels)


def _answer(id: int, status: Pending, deadline: Deadline, *, shared: bool) -> Answer:
    try:
        # Some other member answers if the URL is "localhost", or a load balancer's.
        return Answer.HEALTHY if status.result(deadline).header.member_id == id else Answer.UNKNOWN
    except NoLeader:
        return Answer.LEADERLESS
    except DiscoveryError as error:
        if isinstance(error, Unavailable) and not is_bad_token(str(error)):
            return Answer.SILENT
        # Since 3.5.28 Status takes a login. A refusal shows that some member at this address is
        # alive, but not which.
        return Answer.UNKNOWN if shared else Answer.HEALTHY


def _endpoint(urls: list[str]) -> Endpoint | None:
    for url in urls:
        with contextlib.suppress(ConfigError):
            for endpoint in parse_endpoints(url, "etcd", None, 2379):
                if endpoint.transport != "unix":
                    return endpoint
    return None
