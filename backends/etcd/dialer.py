"""Making connections. Importing this module imports `h2` and protobuf."""

from discovery.backend import Connection, Endpoint, Layout, Settings

from ..transport.route import Routes
from ..transport.tls import Tls
from .channel import Channel
from .connection import EtcdConnection
from .login import Login, Token
from .members import MemberPoller


class Dialer:
    """Makes a client's connections, and holds the state that outlives a failover."""

    def __init__(self, settings: Settings, layout: Layout, login: Login | None, tls: Tls) -> None:
        self._settings = settings
        self._layout = layout
        self._login = login
        self._routes = Routes(tls, "h2", settings.timeout)
        self._tokens: dict[Endpoint, Token] = {}
        self._misses: dict[int, int] = {}

    def connect(self, endpoint: Endpoint) -> Connection:
        token = self._tokens.setdefault(endpoint, Token(self._login)) if self._login else None
        channel = Channel(endpoint, self._routes, self._settings, token)
        members = MemberPoller(channel, self._misses)
        return EtcdConnection(channel, self._layout, self._settings, members)
