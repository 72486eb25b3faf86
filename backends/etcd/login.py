"""The user and the password, from the URL or from etcdctl's variables, and their token."""

import math
import os
import threading
import time
from collections.abc import Callable

import attrs

from discovery import DiscoveryError
from discovery.backend import AccessDenied, ConfigError
from discovery.toolkit import PerProcess

from .. import variables

DENIED_FOR = 1.0  # seconds after a denied login in which further logins fail without a request


@attrs.frozen
class Login:
    user: str
    password: str = attrs.field(repr=False)


def find_login(user: str | None, password: str | None) -> Login | None:
    if password is None:
        password = os.environ.get("ETCDCTL_PASSWORD", "").rstrip("\r\n") or None
    if user is None and (user := variables.text("ETCDCTL_USER")) and password is None:
        user, colon, rest = user.partition(":")
        password = rest if colon else None
    if not user:
        return None
    if password is None:
        raise ConfigError("etcd has a user but no password: write user:password@host in the URL")
    return Login(user, password)


class Token:
    """A client's token for one endpoint. Threads share it, as a login costs the server a bcrypt."""

    def __init__(self, login: Login) -> None:
        self._login = login
        self._locks: PerProcess[threading.RLock] = PerProcess(lambda parent: threading.RLock())
        self._value: bytes | None = None
        self._error: tuple[type[DiscoveryError], str] = (AccessDenied, "")
        self._error_stands_until = -math.inf

    def get(self, authenticate: Callable[[Login], bytes]) -> bytes:
        """Return the token, logging in if needed. Concurrent callers share one login's outcome."""
        asked = time.monotonic()
        if (value := self._value) is not None:
            return value
        with self._locks.get():
            if (value := self._value) is not None:
                return value
            if asked < self._error_stands_until:
                kind, message = self._error
                raise kind(message)
            try:
                value = self._value = authenticate(self._login)
            except DiscoveryError as error:
                self._error = type(error), str(error)
                is_denied = isinstance(error, AccessDenied)
                self._error_stands_until = time.monotonic() + DENIED_FOR * is_denied
                raise
            return value

    def forget(self, rejected: bytes) -> None:
        """Drop the rejected token, unless another thread has already replaced it."""
        if self._value == rejected:
            self._value = None
