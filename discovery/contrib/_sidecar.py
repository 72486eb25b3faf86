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
from typing import Any

from .._check import Check
from .._client import Client
from .._clock import now
from .._errors import ConfigError, DiscoveryError
from .._instance import Instance
from .._registration import Registration

log = logging.getLogger("discovery")

POLL = 0.1
LINGER = 3.0  # for the other master to notice that it is alone, and to register


class Post:
    """One order, carried out."""

    def __init__(self, order: dict[str, Any]) -> None:
        self.client = Client(order["url"], **order["options"])
        self.registration: Registration | None = None
        self._instance = Instance(**order["instance"])
        self._check = Check.http(order["check"]) if order["check"] else None
        self.client._check(self._instance)

    def advertise(self, ready: bool) -> None:
        if ready and self.registration is None:
            self.registration = self.client.register(self._instance, self._check)
        elif not ready and self.registration is not None:
            self.registration.close()
            self.registration = None


class Sidecar:
    def __init__(self, master: int) -> None:
        self._master = master
        self._post: Post | None = None
        self._basis: object = None
        self._linger = False
        self._unread = b""

    def run(self) -> None:
        # Workers inherit the pipe, so its end says nothing about the master. The parent's id does.
        leave_at = math.inf
        try:
            while now() < leave_at:
                for message in self._receive():
                    self._obey(message)
                if os.getppid() != self._master:
                    leave_at = min(leave_at, now() + LINGER * self._linger)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self._post:
                self._post.client.close()

    def _receive(self) -> list[dict[str, Any]]:
        if select.select([0], [], [], POLL)[0]:
            data = os.read(0, 65536)
            self._unread += data
            if not data:
                select.select([], [], [], POLL)
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def _obey(self, message: dict[str, Any]) -> None:
        self._linger, old = message["linger"], None
        basis = message["order"], message["epoch"]
        if basis != self._basis:
            self._basis = basis
            try:
                old, self._post = self._post, Post(message["order"])
            except ConfigError as error:
                log.error("keeping the registration as it was: %s", error)
        if self._post:
            self._post.advertise(message["ready"])
        if old:  # only once the new record is there, so that watchers see no gap
            if self._post and self._post.registration:
                with contextlib.suppress(DiscoveryError):
                    self._post.registration.wait_ready(1)
            old.client.close()


def main(argument: str) -> None:
    if argument == "validate":
        try:
            Post(json.loads(sys.stdin.readline())["order"])
        except ConfigError as error:
            sys.exit(str(error))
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
