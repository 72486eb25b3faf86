"""Settings for etcd."""

import os

import attrs

from discovery.backend import (
    Backend,
    Capability,
    ConfigError,
    Connection,
    Endpoint,
    Layout,
    Record,
    Settings,
    Target,
)

from .. import tls
from .channel import Channel, Login
from .connection import EtcdConnection
from .keys import to_bytes
from .members import MemberPoller
from .pages import Pager, Setbacks

_VARIABLES = {"ca_file": "ETCDCTL_CACERT", "cert_file": "ETCDCTL_CERT", "key_file": "ETCDCTL_KEY"}
_SKIP_VERIFY = "ETCDCTL_INSECURE_SKIP_TLS_VERIFY"


class EtcdBackend(Backend):
    default_port = 2379
    transports = ("http", "https")
    scope_options = ("root",)
    options = ("root", *tls.OPTIONS)
    takes_login = True
    capabilities = frozenset(Capability)

    def __init__(self, settings: Settings) -> None:
        url, options = settings.url, tls.with_environment(settings.options, _VARIABLES)
        hosts = url.hosts or os.environ.get("ETCDCTL_ENDPOINTS", "")
        super().__init__(
            attrs.evolve(settings, url=attrs.evolve(url, hosts=hosts), options=options),
            default_transport="https" if options.keys() & tls.OPTIONS else "http",
        )
        secure = any(endpoint.transport == "https" for endpoint in self.endpoints)
        if secure and tls.flag(_SKIP_VERIFY, os.environ.get(_SKIP_VERIFY) or "false"):
            raise ConfigError(f"gRPC cannot skip verification: unset {_SKIP_VERIFY}, give ca_file")
        self._tls = tls.Tls.of(options)
        self._login = _login(url.username, url.password)
        self._layout = Layout(settings)
        self._misses: dict[int, int] = {}
        self._setbacks: Setbacks = {}

    def connect(self, endpoint: Endpoint) -> Connection:
        channel = Channel(endpoint, self.settings, self._login, self._tls)
        members = MemberPoller(channel, self._misses)
        pager = Pager(channel, self.settings, self._setbacks)
        return EtcdConnection(channel, self._layout, self.settings, members, pager)

    def check(self, subject: Target | Record) -> None:
        super().check(subject)
        if isinstance(subject, Record):
            to_bytes(self._layout.path(subject.key))
        else:
            to_bytes(self._layout.prefix(subject))


def _login(user: str | None, password: str | None) -> Login | None:
    if password is None:
        password = os.environ.get("ETCDCTL_PASSWORD") or None
    if user is None and (user := os.environ.get("ETCDCTL_USER")) and password is None:
        user, colon, rest = user.partition(":")
        password = rest if colon else None
    if not user:
        return None
    if password is None:
        raise ConfigError("etcd has a user but no password: write user:password@host in the URL")
    return Login(user, password)
