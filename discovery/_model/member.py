"""The registry's own servers."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs


@attrs.frozen
class Member:
    """One of the registry's servers. `is_leader` and `healthy` are None if they are unknown."""

    id: str
    name: str
    urls: tuple[str, ...]
    is_leader: bool | None
    healthy: bool | None
    peer_urls: tuple[str, ...] = attrs.field(default=(), kw_only=True)


class Roster(NamedTuple):
    """The members, as one endpoint reports them."""

    members: Sequence[Member]
    revision: int | None
    """The registry's revision, from a quorum. None if the endpoint says that there is no leader."""
