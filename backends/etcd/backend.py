"""Settings for etcd."""

from discovery.backend import (
    Backend,
    ConfigError,
    Connection,
    Endpoint,
    Layout,
    Record,
    Settings,
    Target,
    encode_record,
)

from .channel import Channel, Login
from .connection import EtcdConnection
from .keys import to_bytes
from .members import Census


class EtcdBackend(Backend):
    default_port = 2379
    transports = ("http", "https")
    options = scope_options = ("root",)
    takes_login = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        url = settings.url
        if url.username is not None and url.password is None:
            raise ConfigError("the etcd URL has a user but no password: write user:password@host")
        self._login = Login(url.username, url.password or "") if url.username else None
        self._layout = Layout(settings.options.get("root", "/services"))
        self._misses: dict[int, int] = {}

    def connect(self, endpoint: Endpoint) -> Connection:
        channel = Channel(endpoint, self.settings.timeout, self._login)
        return EtcdConnection(channel, self._layout, self.settings, Census(channel, self._misses))

    def check(self, subject: Target | Record) -> None:
        if isinstance(subject, Record):
            to_bytes(self._layout.path(subject.key))
            encode_record(subject)
        else:
            to_bytes(self._layout.prefix(subject))
