"""Settings for etcd."""

from typing import TYPE_CHECKING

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

from .. import variables
from ..deferred import Deferred
from ..transport import tls
from .keys import to_bytes
from .login import find_login

if TYPE_CHECKING:
    from .dialer import Dialer

_VARIABLES = {"ca_file": "ETCDCTL_CACERT", "cert_file": "ETCDCTL_CERT", "key_file": "ETCDCTL_KEY"}


class EtcdBackend(Backend):
    default_port = 2379
    transports = ("http", "https", "unix")
    scope_options = ("root", "layout")
    options = ("root", "layout", *tls.OPTIONS)
    takes_login = True
    capabilities = frozenset(Capability)

    def __init__(self, settings: Settings) -> None:
        url, options = settings.url, variables.fill_in(settings.options, _VARIABLES)
        hosts = url.hosts or variables.endpoints("ETCDCTL_ENDPOINTS")
        if not hosts and variables.text("ETCDCTL_DISCOVERY_SRV"):
            raise ConfigError(
                "ETCDCTL_DISCOVERY_SRV is set, but SRV records are not looked up: name the"
                " endpoints in the URL, or in ETCDCTL_ENDPOINTS"
            )
        may_be_plain = variables.flag("ETCDCTL_INSECURE_TRANSPORT", default=True)
        super().__init__(
            attrs.evolve(settings, url=attrs.evolve(url, hosts=hosts), options=options),
            default_transport="https"
            if options.keys() & tls.OPTIONS or not may_be_plain
            else "http",
        )
        skips = variables.flag("ETCDCTL_INSECURE_SKIP_TLS_VERIFY")
        self._tls = attrs.evolve(tls.Tls.of(options), verify=not skips)
        self._login = find_login(url.username, url.password)
        login = {"ETCDCTL_USER": url.username, "ETCDCTL_PASSWORD": url.password}
        others = [name for name, given in login.items() if self._login and given is None]
        others += ["ETCDCTL_INSECURE_SKIP_TLS_VERIFY"] if skips else []
        self.variables = variables.in_use(settings.options, _VARIABLES, *others)
        self._layout = Layout(settings, settings.options.get("layout") or "default")
        self._dialer = Deferred(self._load_dialer, "h2", "etcd3", lazy=bool(settings.share))

    def connect(self, endpoint: Endpoint) -> Connection:
        return self._dialer.get().connect(endpoint)

    def fingerprint(self) -> str:
        login = self._login and attrs.astuple(self._login)
        endpoints = sorted(map(attrs.astuple, self.endpoints))
        layout = self._layout
        return repr(["etcd", endpoints, layout.root, layout.style, login, self._tls.fingerprint()])

    def credential_files(self) -> list[str]:
        return self._tls.credential_files

    def service_layout(self) -> Layout:
        return self._layout

    def check(self, subject: Target | Record) -> None:
        super().check(subject)
        if isinstance(subject, Record):
            to_bytes(self._layout.path(subject.key))
        else:
            to_bytes(self._layout.prefix(subject))

    def _load_dialer(self) -> "Dialer":
        from .dialer import Dialer

        return Dialer(self.settings, self._layout, self._login, self._tls)
