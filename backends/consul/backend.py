"""Settings for Consul."""

import ssl

from discovery.backend import Backend, Connection, Endpoint, Prefix, Record, Settings, Target

from . import limits
from .api import Api
from .connection import ConsulConnection
from .members import Census
from .sockets import Sockets


class ConsulBackend(Backend):
    default_port = 8500
    transports = ("http", "https", "unix")
    options = ("token",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._token = settings.options.get("token", "").strip()
        self._census = Census()

    def connect(self, endpoint: Endpoint) -> Connection:
        tls = ssl.create_default_context() if endpoint.transport == "https" else None
        api = Api(Sockets(endpoint, tls), self.settings.timeout, self._token)
        return ConsulConnection(api, self.settings, self._census)

    def check(self, subject: Target | Record) -> None:
        if isinstance(subject, Record):
            limits.check_record(subject)
        elif isinstance(subject, Prefix):
            limits.check_path(subject.prefix, "prefix")
        else:
            limits.check_path(subject.name, "service name")
