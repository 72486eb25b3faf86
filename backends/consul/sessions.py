"""Sessions: the client's own, and one for each lock."""

import logging
import math
import re
from collections.abc import Sequence

import consul

from discovery.backend import AccessDenied, Refused, SessionExpired, Unavailable
from discovery.toolkit import parse_seconds

from .api import Api, prepare

log = logging.getLogger("discovery")

MIN_TTL, MAX_TTL = 10, 86400
RIGHT = "session:write"
LOCK_NODE = "discovery-locks"


class Sessions:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._client = api.client(RIGHT).session
        self._min_ttl = MIN_TTL
        self._may_use_lock_node = True

    def open(self, ttl: float) -> str:
        return self._create(ttl, name="discovery", lock_delay=0)

    def open_for_lock(self, ttl: float) -> str:
        """Open a lock's session, on a node that has no agent if the token allows that.

        A session ends when its node leaves, which such a node never does. If the session still ends
        early, its lock delay keeps others out until the holder has found out.
        """
        fields = {"name": "discovery lock", "lock_delay": math.ceil(ttl), "checks": []}
        if self._may_use_lock_node:
            try:
                return self._create_on_lock_node(ttl, fields)
            except AccessDenied:
                pass
        session = self._create(ttl, **fields)
        if self._may_use_lock_node:
            self._may_use_lock_node = False
            log.info(
                "this client's locks will be lost if %s leaves its cluster. To keep them, give the"
                " token node:write and session:write on the node %r.",
                self._api.name,
                LOCK_NODE,
            )
        return session

    def renew(self, session: str) -> None:
        try:
            self._client.renew(session)
        except consul.NotFound:
            raise SessionExpired(f"{self._api.name} has no session {session}") from None

    def close(self, sessions: Sequence[str]) -> None:
        self._api.send_all([prepare(RIGHT).session.destroy(each) for each in sessions])

    def _create_on_lock_node(self, ttl: float, fields: dict[str, object]) -> str:
        try:
            return self._create(ttl, node=LOCK_NODE, **fields)
        except (Unavailable, Refused) as error:
            if "missing node" not in str(error).lower():
                raise
        self._api.client("node:write").catalog.register(LOCK_NODE, f"{LOCK_NODE}.invalid")
        return self._create(ttl, node=LOCK_NODE, **fields)

    def _create(self, ttl: float, **fields: object) -> str:
        asked = min(max(math.ceil(ttl), self._min_ttl), MAX_TTL)
        try:
            session = self._client.create(ttl=asked, **fields)
        except (Unavailable, Refused) as error:  # the error names the servers' session_ttl_min
            bounds = re.search(r"Invalid Session TTL.* between \[([0-9.hms]+)=", str(error))
            least = parse_seconds("a session's TTL", bounds[1]) if bounds else 0
            if least <= asked:
                raise
            self._min_ttl = math.ceil(least)
            return self._create(ttl, **fields)
        self._api.require_written(session)
        return str(session)
