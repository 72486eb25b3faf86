"""Making connections. Importing this module imports grpcio."""

from discovery.backend import Connection, Endpoint, Layout, Settings

from ..tls import Tls
from .channel import Channel
from .connection import EtcdConnection
from .login import Login
from .members import MemberPoller
from .pages import Pager, Setbacks


class Dialer:
    """Makes a client's connections, and keeps what one has learnt for the next."""

    def __init__(self, settings: Settings, layout: Layout, login: Login | None, tls: Tls) -> None:
        self._settings = settings
        self._layout = layout
        self._login = login
        self._tls = tls
        self._misses: dict[int, int] = {}
        self._setbacks: Setbacks = {}

    def connect(self, endpoint: Endpoint) -> Connection:
        channel = Channel(endpoint, self._settings, self._login, self._tls)
        members = MemberPoller(channel, self._misses)
        pager = Pager(channel, self._settings, self._setbacks)
        return EtcdConnection(channel, self._layout, self._settings, members, pager)
