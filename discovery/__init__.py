"""A service-discovery client for etcd and Consul that is never silently stale."""

from ._check import Check
from ._client import Client
from ._errors import (
    AccessDenied,
    Closed,
    ConfigError,
    DiscoveryError,
    NoInstances,
    NotReady,
    Refused,
    StaleSnapshot,
    Unavailable,
)
from ._instance import Instance
from ._member import Member
from ._registrar import Registrar
from ._registration import Registration
from ._routing.balancer import Attempt, Balancer
from ._service import ServiceWatcher
from ._session import Session
from ._snapshot import Change, Snapshot
from ._status import RegistrationState, RegistrationStatus, SessionStatus, State, Status
from ._subscription import Subscription
from ._watcher import Watcher

__all__ = [
    "AccessDenied",
    "Attempt",
    "Balancer",
    "Change",
    "Check",
    "Client",
    "Closed",
    "ConfigError",
    "DiscoveryError",
    "Instance",
    "Member",
    "NoInstances",
    "NotReady",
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
    "State",
    "Status",
    "Subscription",
    "Unavailable",
    "Watcher",
]
