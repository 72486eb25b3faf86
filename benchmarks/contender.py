"""What all contenders have in common, and this library as one of them."""

import abc
import logging
import math
import time
from typing import ClassVar

import discovery

from .registries import Place


class Contender(abc.ABC):
    """Keeps a copy of one service. Its listener does nothing but call `heard`."""

    name: ClassVar[str]

    def __init__(self, place: Place) -> None:
        self.place = place
        self.heard_at = -math.inf
        self.complained_at = math.inf

    def heard(self, change: object = None) -> None:
        self.heard_at = time.monotonic()

    def complain(self) -> None:
        """Note the first time that the application could tell that something is wrong."""
        self.complained_at = min(self.complained_at, time.monotonic())

    @abc.abstractmethod
    def start(self) -> None:
        """Begin to sync, and then to watch."""

    @abc.abstractmethod
    def port_of(self, id: str) -> int | None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class Discovery(Contender):
    name = "discovery"

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        root = None if place.url.startswith("consul") else place.root
        self.client = discovery.Client(place.url, root=root, ca_file=place.ca_file)
        self.watcher = self.client.watch_service(place.service)
        logging.getLogger("discovery").addFilter(self._logged)

    def start(self) -> None:
        self.watcher.subscribe(self.heard)

    def port_of(self, id: str) -> int | None:
        instance = self.watcher.snapshot().get(id)
        return instance.port if instance else None

    def close(self) -> None:
        self.client.close()
        logging.getLogger("discovery").removeFilter(self._logged)

    def _logged(self, warning: logging.LogRecord) -> bool:
        self.complain()
        return False
