"""Making connections. Importing this module imports py-consul."""

import functools
import logging

from discovery.backend import Connection, Endpoint, Settings

from ..transport.http1_pool import Http1Pool
from ..transport.route import Routes
from ..transport.tls import Tls
from .api import LIMIT_HINT, Api
from .connection import ConsulConnection
from .credentials import Credentials
from .members import MemberPoller

log = logging.getLogger("discovery")


class Dialer:
    """Makes a client's connections, and holds the state that outlives a failover."""

    def __init__(
        self, settings: Settings, credentials: Credentials, tls: Tls, base_path: str
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._routes = Routes(tls, "http/1.1", settings.timeout)
        self._base_path = base_path
        self._members = MemberPoller()

    def connect(self, endpoint: Endpoint) -> Connection:
        settings, warn = self._settings, functools.partial(_warn_of_crowding, endpoint)
        pool = Http1Pool(self._routes.to(endpoint), settings.max_bytes, settings.ttl, warn)
        api = Api(pool, endpoint, settings, self._credentials, self._base_path)
        return ConsulConnection(api, settings, self._members)


def _warn_of_crowding(endpoint: Endpoint) -> None:
    log.warning(
        "Consul at %s turns new connections away, so watches poll it for a while. %s",
        endpoint,
        LIMIT_HINT,
    )
