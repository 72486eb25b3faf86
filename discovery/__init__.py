"""A service-discovery client for etcd, Consul and Kubernetes that is never silently stale."""

import logging as _logging

from ._client import Client
from ._connection import Session
from ._keys import Config
from ._locking import Election, Leadership, Lock
from ._model import (
    AccessDenied,
    Change,
    Closed,
    ConfigError,
    DiscoveryError,
    Instance,
    LockError,
    LockLost,
    Member,
    NoInstances,
    NotReady,
    OutcomeUnknown,
    Refused,
    RegistrationState,
    RegistrationStatus,
    SessionStatus,
    Snapshot,
    StaleSnapshot,
    State,
    Status,
    Unavailable,
    WatchRefused,
)
from ._model import escape_log_record as _escape_log_record
from ._model import export as _export
from ._registration import Check, Registrar, Registration
from ._routing import Attempt, Balancer, Explanation, ServiceWatcher, Standing, TrafficCounts
from ._threads import Subscription
from ._threads import handle_log_record as _handle_log_record
from ._watch import Watcher

__all__ = [
    "AccessDenied",
    "Attempt",
    "Balancer",
    "Change",
    "Check",
    "Client",
    "Closed",
    "Config",
    "ConfigError",
    "DiscoveryError",
    "Election",
    "Explanation",
    "Instance",
    "Leadership",
    "Lock",
    "LockError",
    "LockLost",
    "Member",
    "NoInstances",
    "NotReady",
    "OutcomeUnknown",
    "Refused",
    "Registrar",
    "Registration",
    "RegistrationState",
    "RegistrationStatus",
    "ServiceWatcher",
    "Session",
    "SessionStatus",
    "Snapshot",
    "StaleSnapshot",
    "Standing",
    "State",
    "Status",
    "Subscription",
    "TrafficCounts",
    "Unavailable",
    "WatchRefused",
    "Watcher",
]
_export(__name__)
_logging.getLogger("discovery").addFilter(_escape_log_record)
_logging.getLogger("discovery").handle = _handle_log_record  # type: ignore[method-assign]
