"""Finding an endpoint's addresses without blocking, since `getaddrinfo` has no deadline."""

import contextlib
import ipaddress
import socket
import threading
from typing import Any

from discovery.backend import Endpoint
from discovery.toolkit import PerProcess, Process

from .errors import Failure

Address = tuple[socket.AddressFamily, Any]


class Lookup:
    """One lookup of a name. `outcome` is None until `thread` has finished it."""

    def __init__(self, outcome: list[Address] | None = None) -> None:
        self.outcome: list[Address] | Failure | None = outcome
        self.thread: threading.Thread | None = None
        self.process = Process()


class Resolver:
    """Looks a name up for each dial. Overlapping dials share one lookup, and so one thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.known: list[Address] = []
        """The addresses from the last successful lookup."""
        self._endpoint = endpoint
        self._literal = _literal(endpoint)
        self._locks: PerProcess[threading.RLock] = PerProcess(lambda parent: threading.RLock())
        self._latest = Lookup([])
        self._failed: list[Address] = []  # the latest is last

    def look_up(self) -> Lookup:
        if self._literal:
            return Lookup([self._literal])
        with self._locks.get():
            if self._latest.outcome is None and not self._latest.process.inherited:
                return self._latest
            lookup = Lookup()
            lookup.thread = threading.Thread(
                target=self._run, args=[lookup], name="discovery-lookup", daemon=True
            )
            try:
                lookup.thread.start()
            except (RuntimeError, MemoryError) as error:  # as at the exit of Python 3.12
                lookup.outcome = self.known or Failure(
                    f"cannot be looked up ({error}). Check this process's limit on threads."
                )
            self._latest = lookup
            return lookup

    def note_failure(self, address: Address) -> None:
        """Make the next dial try this address last, so that it does not hide the name's others."""
        self._failed = [*(each for each in self._failed if each != address), address]

    def _run(self, lookup: Lookup) -> None:
        endpoint = self._endpoint
        try:
            rows = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        except Exception as error:
            lookup.outcome = Failure(f"cannot be looked up ({error}). Check its name, and DNS.")
            return
        found = [(family, address) for family, *_, address in rows]
        failed = self._failed = [each for each in self._failed if each in found]
        lookup.outcome = self.known = [each for each in found if each not in failed] + failed


def _literal(endpoint: Endpoint) -> Address | None:
    if endpoint.transport == "unix":
        return socket.AF_UNIX, endpoint.host
    if "%" not in endpoint.host:  # only a lookup turns an IPv6 zone into a number
        with contextlib.suppress(ValueError):
            version = ipaddress.ip_address(endpoint.host).version
            family = socket.AF_INET if version == 4 else socket.AF_INET6
            return family, (endpoint.host, endpoint.port)
    return None
