"""Making connections. Importing this module imports py-consul."""

from discovery.backend import Connection, Endpoint, Settings

from ..tls import Tls
from .api import Api
from .connection import ConsulConnection
from .credentials import Credentials
from .members import MemberPoller
from .transport import ConnectionPool


class Dialer:
    """Makes a client's connections, and keeps what one has learnt for the next."""

    def __init__(
        self, settings: Settings, credentials: Credentials, tls: Tls, base_path: str
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._tls = tls
        self._base_path = base_path
        self._members = MemberPoller()

    def connect(self, endpoint: Endpoint) -> Connection:
        settings, tls = self._settings, self._tls
        context = tls.context() if endpoint.transport == "https" else None
        pool = ConnectionPool(endpoint, context, tls.server_name, settings.max_bytes, settings.ttl)
        api = Api(pool, settings, self._credentials, self._base_path)
        return ConsulConnection(api, settings, self._members)
