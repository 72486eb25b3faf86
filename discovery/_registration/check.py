"""Health checks that gate a registration."""

import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

from .._model import ConfigError, check_callable, parse_count, parse_seconds, split_address


class Check:
    """Calls `probe` every `interval` seconds. It passes if it returns something true in time.

    The first pass advertises an instance. `fall` failures in a row withdraw it, and it then takes
    `rise` passes in a row to bring it back. Raising is a failure, and so is every `timeout`
    seconds that a call takes.
    """

    def __init__(
        self,
        probe: Callable[[], object],
        *,
        interval: float = 1.0,
        timeout: float = 2.0,
        rise: int = 2,
        fall: int = 3,
    ) -> None:
        check_callable(probe, "a check")
        self.probe = probe
        self.interval = parse_seconds("interval", interval, 0.01)
        self.timeout = parse_seconds("timeout", timeout, 0.01)
        self.rise = parse_count("rise", rise)
        self.fall = parse_count("fall", fall)

    @classmethod
    def tcp(cls, address: str, **timing: Any) -> "Check":
        """Passes while `host:port` accepts connections."""
        host, port = split_address(address)

        def connects() -> bool:
            socket.create_connection((host, port), check.timeout).close()
            return True

        check = cls(connects, **timing)
        return check

    @classmethod
    def http(cls, url: str, **timing: Any) -> "Check":
        """Passes while a GET gets a status from 200 to 399. It follows no redirect or proxy."""
        import http.client  # late, since it loads ssl, and a watch needs neither

        try:
            parts = urlsplit(url.strip())
        except ValueError as error:
            raise ConfigError(f"a check's URL cannot be read: {error}") from None
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ConfigError("a check's URL must be http:// or https://, without a login")
        secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        host, port = split_address(parts.netloc, kind.default_port)
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")

        def answers() -> bool:
            connection = kind(host, port, timeout=check.timeout)
            try:
                connection.request("GET", quote(path, safe="%/?&=:;,+@"))
                with connection.getresponse() as response:
                    if not 200 <= response.status < 400:
                        raise OSError(f"{parts.netloc}{parts.path} answered {response.status}")
            finally:
                connection.close()
            return True

        check = cls(answers, **timing)
        return check


def as_check(check: Check | Callable[[], object] | None) -> Check | None:
    return check if check is None or isinstance(check, Check) else Check(check)
