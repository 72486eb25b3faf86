"""Health checks that gate a registration."""

import contextlib
import copy
import math
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from .._model import ConfigError, check_callable, parse_count, parse_seconds, split_address
from .._threads import now

if TYPE_CHECKING:
    from http.client import HTTPConnection

MAX_REDIRECTS = 5


class Check:
    """A health check that decides whether a registered instance is advertised.

    `probe` is called every `interval` seconds, and passes if it returns something true. It fails if
    it raises, and once for every `timeout` seconds that a call takes. The first pass advertises the
    instance, `fall` failures in a row withdraw it, and `rise` passes in a row bring it back.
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
        """Return a check that passes while `address`, a `host:port`, accepts connections."""
        host, port = split_address(address)

        def connects() -> bool:
            socket.create_connection((host, port), check.timeout).close()
            return True

        check = cls(connects, **timing)
        return check

    @classmethod
    def http(cls, url: str, **timing: Any) -> "Check":
        """Return a check that passes while a GET of `url` ends in a status from 200 to 299.

        It uses no proxy. It follows redirects on the same host only, because another host's answer
        says nothing about this one.
        """
        first = _Page.at(url.strip())
        check = cls(lambda: first.answers(check.timeout), **timing)
        return check


class _Page(NamedTuple):
    url: SplitResult
    host: str
    port: int
    kind: "type[HTTPConnection]"

    @classmethod
    def at(cls, url: str) -> "_Page":
        import http.client  # imported late, since it loads ssl, and a watch needs neither

        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise ConfigError(f"a check's URL cannot be read: {error}") from None
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ConfigError("a check's URL must be http:// or https://, without a login")
        secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        return cls(parts, *split_address(parts.netloc, kind.default_port), kind)

    def __str__(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc}{self.url.path}"  # a query may be secret

    def answers(self, timeout: float, redirects: int = MAX_REDIRECTS) -> bool:
        status, location = self._get(timeout)
        if 200 <= status < 300:
            return True
        if not (300 <= status < 400 and location and redirects):
            raise OSError(f"{self} answered {status}")
        page = _Page.at(urljoin(self.url.geturl(), location))
        try:
            if page.host.lower() != self.host.lower():
                raise OSError("that is on another host")
            return page.answers(timeout, redirects - 1)
        except OSError as error:
            raise OSError(f"{self} redirects to {page}: {error}") from None

    def _get(self, timeout: float) -> tuple[int, str | None]:
        url = self.url
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
        with contextlib.closing(self.kind(self.host, self.port, timeout=timeout)) as connection:
            connection.request("GET", quote(path, safe="%/?&=:;,+@"))
            with connection.getresponse() as response:
                return response.status, response.getheader("Location")


def shared_check(check: Check) -> Check:
    """Return a copy of the check that the runners of several registries can share.

    The probe is still called one call at a time, and about as often as for one runner.
    """
    lock, ran_at = threading.Lock(), -math.inf
    result: object = None
    error: Exception | None = None

    def probe() -> object:
        nonlocal ran_at, result, error
        with lock:
            if now() - ran_at > 0.8 * check.interval:  # so no runner gets one result twice
                try:
                    result, error = check.probe(), None
                except Exception as raised:
                    error = raised
                ran_at = now()
            if error:
                raise error
            return result

    shared = copy.copy(check)
    shared.probe = probe
    return shared


def as_check(check: Check | Callable[[], object] | None) -> Check | None:
    return check if check is None or isinstance(check, Check) else Check(check)
