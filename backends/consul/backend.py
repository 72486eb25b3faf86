"""Settings for Consul."""

import re
from typing import TYPE_CHECKING
from urllib.parse import unquote

import attrs

from discovery.backend import (
    Backend,
    Capability,
    ConfigError,
    Connection,
    Endpoint,
    Prefix,
    Record,
    Settings,
    Target,
)

from .. import variables
from ..deferred import Deferred
from ..transport import tls
from . import limits
from .credentials import Credentials

if TYPE_CHECKING:
    from .dialer import Dialer

_VARIABLES = {
    "ca_file": "CONSUL_CACERT",
    "ca_path": "CONSUL_CAPATH",
    "cert_file": "CONSUL_CLIENT_CERT",
    "key_file": "CONSUL_CLIENT_KEY",
    "server_name": "CONSUL_TLS_SERVER_NAME",
    "verify": "CONSUL_HTTP_SSL_VERIFY",
    "namespace": "CONSUL_NAMESPACE",
    "partition": "CONSUL_PARTITION",
}


class ConsulBackend(Backend):
    default_port = 8500
    transports = ("http", "https", "unix")
    scope_options = ("datacenter", "namespace", "partition")
    options = ("token", "token_file", "ca_path", "verify", *tls.OPTIONS, *scope_options)
    capabilities = frozenset(Capability)

    def __init__(self, settings: Settings) -> None:
        url, given = settings.url, settings.options
        if settings.decode:
            raise ConfigError(
                "consul:// takes no decode=: Consul gives every instance in its own format"
            )
        required = variables.flag("CONSUL_HTTP_SSL")
        secure = required or any(name in given for name in (*tls.OPTIONS, "ca_path"))
        hosts = url.hosts or variables.endpoints("CONSUL_HTTP_ADDR")
        # As with the consul command, `http://` does not undo a request for TLS. Only the URL's
        # own `consul+http://` does.
        if url.transport != "http" and (required or (secure and not url.hosts)):
            hosts = re.sub(r"(^|,)\s*http://", r"\1https://", hosts, flags=re.IGNORECASE)
        hosts, self._base_path = (hosts, "") if url.hosts else _as_the_command_reads(hosts)
        options = variables.fill_in(given, _VARIABLES)
        super().__init__(
            attrs.evolve(settings, url=attrs.evolve(url, hosts=hosts), options=options),
            default_transport="https" if secure else "http",
        )
        self._tls = tls.Tls.of(options)
        self._credentials = Credentials(given)
        self.variables = variables.in_use(given, _VARIABLES, *self._credentials.variables)
        self._dialer = Deferred(self._load_dialer, "consul", "h11", lazy=bool(settings.share))

    def connect(self, endpoint: Endpoint) -> Connection:
        return self._dialer.get().connect(endpoint)

    def fingerprint(self) -> str:
        endpoints = sorted(map(attrs.astuple, self.endpoints))
        access = self._credentials.fingerprint(), self._tls.fingerprint()
        return repr([self.identity(), endpoints, access])

    def credential_files(self) -> list[str]:
        return [*self._tls.credential_files, *filter(None, [self._credentials.token.file])]

    def require(self, capability: Capability) -> None:
        if capability is Capability.LOCKS and "datacenter" in self.settings.options:
            raise ConfigError(
                "a lock is in the agent's own datacenter, as its session is: use a client without"
                " datacenter="
            )

    def identity(self) -> str:
        return super().identity() + self._base_path

    def lock_name(self, name: str) -> str:
        """Drop leading, trailing and doubled slashes from the name, as the consul command does."""
        return super().lock_name(
            "/".join(part for part in name.split("/") if part not in ("", "."))
        )

    def check(self, subject: Target | Record) -> None:
        super().check(subject)
        if isinstance(subject, Record):
            limits.check_record(subject)
        elif isinstance(subject, Prefix):
            limits.check_path(subject.prefix, "prefix")
        else:
            limits.check_service(subject.name)

    def _load_dialer(self) -> "Dialer":
        from .dialer import Dialer

        return Dialer(self.settings, self._credentials, self._tls, self._base_path)


def _as_the_command_reads(text: str) -> tuple[str, str]:
    """Split $CONSUL_HTTP_ADDR into a host and a path prefix. A URL's default port is 80 or 443."""
    url = re.fullmatch(r"(https?)://([^/,]+)(/[^,?#]*)?", text, re.IGNORECASE)
    if url is None:
        return text, ""
    scheme, host, path = url[1].lower(), url[2], unquote(url[3] or "").rstrip("/")
    port = "" if re.search(r":[^\]]*$", host) else ":443" if scheme == "https" else ":80"
    return f"{scheme}://{host}{port}", path
