"""Values, errors, settings, URLs and record formats. Nothing here starts a thread or does I/O."""

from .address import join_address, split_address
from .arguments import check_callable, parse_count, parse_flag, parse_seconds
from .errors import (
    AccessDenied,
    Closed,
    ConfigError,
    DiscoveryError,
    Diverged,
    HistoryGone,
    NoInstances,
    NotReady,
    Overloaded,
    Refused,
    SessionExpired,
    StaleSnapshot,
    Unavailable,
    WatchRefused,
    as_discovery_error,
    explain,
    overdue,
)
from .exports import export
from .instance import (
    Instance,
    check_meta,
    check_name,
    check_service_name,
    check_tags,
    decoded_instance,
)
from .layout import Layout
from .member import Member, Roster
from .pacing import batches, paced
from .records import Key, Malformed, Record, covers, decode_record, encode_record
from .settings import Settings, parse_share, resolve_settings
from .snapshot import Change, Snapshot, V, difference, edit, replace
from .status import RegistrationState, RegistrationStatus, SessionStatus, State, Status, state_of
from .target import Batch, Entry, Members, Prefix, Service, Target
from .url import Endpoint, parse_endpoints, parse_url

__all__ = [
    "AccessDenied",
    "Batch",
    "Change",
    "Closed",
    "ConfigError",
    "DiscoveryError",
    "Diverged",
    "Endpoint",
    "Entry",
    "HistoryGone",
    "Instance",
    "Key",
    "Layout",
    "Malformed",
    "Member",
    "Members",
    "NoInstances",
    "NotReady",
    "Overloaded",
    "Prefix",
    "Record",
    "Refused",
    "RegistrationState",
    "RegistrationStatus",
    "Roster",
    "Service",
    "SessionExpired",
    "SessionStatus",
    "Settings",
    "Snapshot",
    "StaleSnapshot",
    "State",
    "Status",
    "Target",
    "Unavailable",
    "V",
    "WatchRefused",
    "as_discovery_error",
    "batches",
    "check_callable",
    "check_meta",
    "check_name",
    "check_service_name",
    "check_tags",
    "covers",
    "decode_record",
    "decoded_instance",
    "difference",
    "edit",
    "encode_record",
    "explain",
    "export",
    "join_address",
    "overdue",
    "paced",
    "parse_count",
    "parse_endpoints",
    "parse_flag",
    "parse_seconds",
    "parse_share",
    "parse_url",
    "replace",
    "resolve_settings",
    "split_address",
    "state_of",
]
