"""Names of services and locks. They go into paths and selectors, so each is checked."""

import hashlib
import re

from discovery.backend import ConfigError

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SERVICE = re.compile(
    rf"(?:(?P<before>{_LABEL})/)?(?P<name>{_LABEL})(?(before)|(?:\.(?P<after>{_LABEL}))?)"
)
_RULE = "up to 63 lower-case letters, digits and inner '-'"


def check_namespace(name: str) -> str:
    if not re.fullmatch(_LABEL, name):
        raise ConfigError(f"{name!r} cannot name a namespace, which has {_RULE}")
    return name


def split_service(text: str, default_namespace: str) -> tuple[str, str]:
    """Return the namespace and the name. `api.payments` is `payments/api` in a URL-safe form."""
    if not (found := _SERVICE.fullmatch(text)):
        raise ConfigError(
            f"{text!r} cannot name a Kubernetes Service: write name, namespace/name or"
            f" name.namespace, each part with {_RULE}"
        )
    return found["before"] or found["after"] or default_namespace, found["name"]


def lease_name(lock: str) -> str:
    """Return the name of a lock's Lease. A legal name is kept, to match other programs' Leases."""
    if len(lock) <= 253 and all(re.fullmatch(r"(?!-)[a-z0-9-]+(?<!-)", p) for p in lock.split(".")):
        return lock
    words = re.findall("[a-z0-9]+", lock.lower()[:100])
    return "-".join([*words, hashlib.sha256(lock.encode()).hexdigest()[:16]])
