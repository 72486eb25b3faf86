"""The process that keeps a gunicorn master registered, and that ends when the master does.

It exits only with 0 or 1: some gunicorn releases halt when any child exits with 3 or 4.
"""

import contextlib
import json
import logging
import math
import os
import select
import signal
import sys
import time
from typing import Any

from discovery import Check, Client, ConfigError, DiscoveryError, Instance, Registration
from discovery.backend import Record
from discovery.toolkit import as_advertised

log = logging.getLogger("discovery")

POLL = 0.1
LINGER = 3.0  # for the other master to notice that it is alone, and to register


class Advertiser:
    """The client and the registration for one configuration."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.client = Client(config["url"], **config["options"])
        self.registration: Registration | None = None
        self._instance = as_advertised(self.client.backend, Instance(**config["instance"]))
        checks = [Check.tcp(self._instance.address)] if config.get("doubtful") else []
        checks += [Check.http(config["check"])] if config["check"] else []
        self._check = Check(lambda: all(each.probe() for each in checks)) if checks else None
        self.client.backend.check(Record(self._instance, 0))

    def advertise(self, ready: bool) -> None:
        if ready and self.registration is None:
            self.registration = self.client.register(self._instance, self._check)
        elif not ready and self.registration is not None:
            self.registration.close()
            self.registration = None


class Sidecar:
    def __init__(self, master: int) -> None:
        self._master = master
        self._advertiser: Advertiser | None = None
        self._applied: object = None
        self._linger = False
        self._unread = b""

    def run(self) -> None:
        # Workers inherit the pipe, so it stays open when the master dies. The parent's pid changes.
        leave_at = math.inf
        try:
            while time.monotonic() < leave_at:
                for message in self._receive():
                    self._handle(message)
                if os.getppid() != self._master:
                    leave_at = min(leave_at, time.monotonic() + (LINGER if self._linger else 0))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self._advertiser:
                self._advertiser.client.close()

    def _receive(self) -> list[dict[str, Any]]:
        if select.select([0], [], [], POLL)[0]:
            data = os.read(0, 65536)
            self._unread += data
            if not data:
                select.select([], [], [], POLL)
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def _handle(self, message: dict[str, Any]) -> None:
        self._linger = message["linger"]
        old = None
        wanted = message["order"], message["epoch"]
        if wanted != self._applied:
            self._applied = wanted
            try:
                old, self._advertiser = self._advertiser, Advertiser(message["order"])
            except ConfigError as error:
                log.error("keeping the registration as it was: %s", error)
        if self._advertiser:
            self._advertiser.advertise(message["ready"])
        if old:  # only once the new record is there, so that watchers see no gap
            if self._advertiser and self._advertiser.registration:
                with contextlib.suppress(DiscoveryError):
                    self._advertiser.registration.wait_ready(1)
            old.client.close()


def main(argument: str) -> None:
    if argument == "validate":
        try:
            Advertiser(json.loads(sys.stdin.readline())["order"])
        except ConfigError as error:
            sys.exit(str(error))
        print("valid")
        return
    logging.basicConfig(
        level=logging.INFO,
        format="[%(asctime)s] [%(process)d] [%(levelname)s] discovery: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S %z",
    )
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2"):  # meant for gunicorn
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    Sidecar(int(argument)).run()


if __name__ == "__main__":
    main(sys.argv[1])
