"""Values, errors, settings, URLs and record formats. Nothing here starts a thread or does I/O."""

from .address import join_address, split_address
from .advertise import Address, as_address, choose_address, is_wildcard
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
from .inspection import Inspection
from .instance import (
    Instance,
    check_meta,
    check_name,
    check_port_name,
    check_service_name,
    check_tags,
    decoded_instance,
    plain_fields,
)
from .layout import Layout
from .member import Member, Roster
from .pacing import batches, paced
from .records import Drain, Key, Malformed, Record, covers, decode_record, encode_record
from .settings import Settings, parse_share, resolve_settings
from .snapshot import Change, Snapshot, V, difference, edit, replace
from .status import RegistrationState, RegistrationStatus, SessionStatus, State, Status, state_of
from .target import Batch, Entry, Members, Prefix, Service, Target
from .text import printable
from .url import Endpoint, parse_endpoints, parse_url

__all__ = [
    "AccessDenied",
    "Address",
    "Batch",
    "Change",
    "Closed",
    "ConfigError",
    "DiscoveryError",
    "Diverged",
    "Drain",
    "Endpoint",
    "Entry",
    "HistoryGone",
    "Inspection",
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
    "as_address",
    "as_discovery_error",
    "batches",
    "check_callable",
    "check_meta",
    "check_name",
    "check_port_name",
    "check_service_name",
    "check_tags",
    "choose_address",
    "covers",
    "decode_record",
    "decoded_instance",
    "difference",
    "edit",
    "encode_record",
    "explain",
    "export",
    "is_wildcard",
    "join_address",
    "overdue",
    "paced",
    "parse_count",
    "parse_endpoints",
    "parse_flag",
    "parse_seconds",
    "parse_share",
    "parse_url",
    "plain_fields",
    "printable",
    "replace",
    "resolve_settings",
    "split_address",
    "state_of",
]
