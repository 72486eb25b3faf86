"""The interface between the core and a registry. docs/backends.md is the guide to it.

A backend translates a protocol. Retries, backoff, failover and threads are the core's job. Every
request ends within `settings.timeout`, and fails with one of the errors that are exported here.
"""

from .._config import Endpoint, Settings, parse_endpoints
from .._formats import (
    Drain,
    Inspection,
    Key,
    Layout,
    Malformed,
    Record,
    decode_record,
    encode_record,
)
from .._model import (
    AccessDenied,
    Batch,
    ConfigError,
    Diverged,
    Entry,
    HistoryGone,
    Members,
    Overloaded,
    Prefix,
    Refused,
    Roster,
    Service,
    SessionExpired,
    Target,
    Unavailable,
    decoded_instance,
    paced,
)
from .._model import export as _export
from ._agent import AgentConnection, Failing
from ._backend import Backend
from ._capabilities import Capability
from ._connection import Connection, Position, Stream
from ._locks import Holder, LockView
from ._polling import PollingStream
from ._publishing import Listing

__all__ = [
    "AccessDenied",
    "AgentConnection",
    "Backend",
    "Batch",
    "Capability",
    "ConfigError",
    "Connection",
    "Diverged",
    "Drain",
    "Endpoint",
    "Entry",
    "Failing",
    "HistoryGone",
    "Holder",
    "Inspection",
    "Key",
    "Layout",
    "Listing",
    "LockView",
    "Malformed",
    "Members",
    "Overloaded",
    "PollingStream",
    "Position",
    "Prefix",
    "Record",
    "Refused",
    "Roster",
    "Service",
    "SessionExpired",
    "Settings",
    "Stream",
    "Target",
    "Unavailable",
    "decode_record",
    "decoded_instance",
    "encode_record",
    "paced",
    "parse_endpoints",
]
_export(__name__)
