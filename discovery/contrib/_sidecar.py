"""The process that keeps a gunicorn master registered, and that ends when the master does."""

import contextlib
import json
import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from discovery import Check, Client, ConfigError, DiscoveryError, Instance, Registration
from discovery.toolkit import check_instance, register_server

from .._helpers import send_reply
from ._drains import Drains
from ._health import WAIT, HealthPage

log = logging.getLogger("discovery")

DRAINS_DESCRIPTOR = 3
POLL = 0.1
LINGER = 3.0  # after USR2: seconds for the other master to notice that it is alone, and register


class Advertiser:
    """The client and the registration for one configuration."""

    def __init__(self, config: dict[str, Any], finished_at: Callable[[], float]) -> None:
        self.client = Client(config["url"], **config["options"])
        self.registration: Registration | None = None
        self._instance = check_instance(self.client, Instance(**config["instance"]))
        probes = [Check.tcp(self._instance.address).probe] if config.get("doubtful") else []
        probes += [HealthPage(config["check"], finished_at)] if config["check"] else []
        check = Check(lambda: all(probe() for probe in probes), timeout=3 * WAIT)
        self._check = check if probes else None

    def advertise(self, ready: bool, drains: Drains) -> None:
        if ready and self.registration is None:
            self.registration = register_server(self.client, self._instance, self._check, drains)
        elif not ready and self.registration is not None:
            self.registration.close()
            self.registration = None


class Sidecar:
    def __init__(self, master: int, drains: Drains) -> None:
        self._master = master
        self._drains = drains
        self._advertisers: dict[str, Advertiser] = {}  # by the JSON of the epoch and the config
        self._linger, self._finished_at = False, 0.0
        self._last: object = None
        self._unread = b""

    def run(self) -> None:
        # Workers inherit the master's socket, so only a new parent pid shows that it has died.
        leave_at = math.inf
        try:
            while time.monotonic() < leave_at:
                for message in self._receive():
                    self._handle(message)
                if os.getppid() != self._master:
                    leave_at = min(leave_at, time.monotonic() + (LINGER if self._linger else 0))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _close(self._advertisers.values())

    def _receive(self) -> list[dict[str, Any]]:
        if select.select([0], [], [], POLL)[0]:
            data = os.read(0, 65536)
            self._unread += data
            if not data:
                select.select([], [], [], POLL)
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def _handle(self, message: dict[str, Any]) -> None:
        self._linger, self._finished_at = message["linger"], message.pop("finished_at")
        if message == self._last:  # under traffic, only `finished_at` changes, every second
            return
        self._last = message
        old = self._advertisers
        orders = {json.dumps([message["epoch"], each]): each for each in message["orders"]}
        try:
            self._advertisers = {
                key: old.get(key) or Advertiser(order, lambda: self._finished_at)
                for key, order in orders.items()
            }
        except ConfigError as error:
            log.error("keeping the registration as it was: %s", error)
        for advertiser in self._advertisers.values():
            advertiser.advertise(message["ready"], self._drains)
        if outdated := [each for key, each in old.items() if key not in self._advertisers]:
            for advertiser in self._advertisers.values():  # first, so that watchers see no gap
                if advertiser.registration:
                    with contextlib.suppress(DiscoveryError):
                        advertiser.registration.wait_ready(1)
            _close(outdated)


def _close(advertisers: Collection[Advertiser]) -> None:
    """Close the clients in parallel, so that a frozen registry delays no other withdrawal."""
    with ThreadPoolExecutor(len(advertisers) or 1, "discovery-close") as pool:
        for advertiser in advertisers:
            pool.submit(advertiser.client.close)


def validate(config: dict[str, Any]) -> None:
    try:
        Advertiser(config, time.monotonic)
    except ConfigError as error:
        send_reply(str(error))
    else:
        send_reply(None)


def serve(master: int) -> None:
    logging.basicConfig(
        level=logging.INFO,
        format="[%(asctime)s] [%(process)d] [%(levelname)s] discovery: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S %z",
    )
    Sidecar(master, Drains(DRAINS_DESCRIPTOR)).run()
