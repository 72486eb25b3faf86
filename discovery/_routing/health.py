"""All that a balancer has learnt about its instances from their attempts."""

import collections
import logging
from collections.abc import Callable, Container
from typing import Any

from .backlog import Backlog
from .ejections import Ejections
from .lanes import Lane
from .peers import Fault, Peers
from .rules import Rules
from .supply import Counters


class Health:
    """Decides which instances to avoid.

    It has no lock and reads no clock. What it keeps about each instance has a fixed size.
    """

    def __init__(self, counters: Counters, on_doubt: Callable[[], None]) -> None:
        self.failures: dict[str, int] = {}
        self.backlog = Backlog()
        self.ejections = Ejections()
        self.peers = Peers(on_doubt)
        self.hung: dict[str, Fault] = {}
        self.news: collections.deque[tuple[int, str]] = collections.deque(maxlen=100)
        """A log level and a line, for each change in which instances are avoided."""
        self.has_changed = False
        """Whether the plan has to be made again because of such a change."""
        self._announced: set[str] = set()
        """The ejected addresses whose return has yet to be logged."""
        self._counters = counters

    @property
    def suspects(self) -> dict[str, Fault]:
        return {address: each.fault for address, each in self.peers.suspects.items()} | self.hung

    def admits(self, now: float, address: str, share: float) -> bool:
        """Whether an instance whose turn has come should take it."""
        if self.backlog.admits(address, share, now):
            return self.peers.admits(address, now)
        if address not in self.hung and self.backlog.is_hung(address, now):
            self.hung[address] = Fault.HUNG
            self._announce(logging.WARNING, f"{address} {Fault.HUNG.value}, and is passed over")
        return False

    def is_avoided(self, address: str) -> bool:
        return address in self.peers.suspects or address in self.backlog.stalled_at

    def ejected(self, among: Container[str], now: float) -> dict[str, float]:
        """Return the ejected addresses in `among`, each with the time at which it returns."""
        before, ejected = self._announced, self.ejections.ejected(now)
        self._announced = set(ejected)
        for address in before - ejected.keys():
            if address in among:
                self.news.append((logging.INFO, f"{address} is back from its ejection"))
        return {address: until for address, until in ejected.items() if address in among}

    def compare(
        self, address: str, ok: bool | None, delay: float | None, now: float, size: int
    ) -> None:
        """Compare an attempt with the peers'. A cancelled one counts only if it was slow."""
        if ok is False:
            self.failures[address] = self.failures.get(address, 0) + 1
        elif ok is None and not self.peers.is_slow(delay):
            return
        elif ok and address in self.hung:
            del self.hung[address]
            self._announce(logging.INFO, f"{address} answers again")
        if not self.peers.ended(address, ok is False, delay, now, size):
            return
        if suspect := self.peers.suspects.get(address):
            line = f"{address} {suspect.fault.value}, and gets only a trickle of requests"
            self._announce(logging.WARNING, line)
        else:
            self._announce(logging.INFO, f"{address} does as well as its peers again")

    def consider_ejecting(
        self, address: str, rules: Rules, lanes: list[Lane], has_standby: bool, now: float
    ) -> None:
        if not self.ejections.failed(address, rules, now):
            return
        if address in self.peers.suspects or not self.ejections.is_shared(
            address, lanes, has_standby, rules, now
        ):
            seconds = self.ejections.eject(address, rules, now)
            self._counters.add("ejections")
            self._announced.add(address)
            line = f"{address} keeps failing, and is ejected for {seconds:g} s"
            self._announce(logging.WARNING, line)

    def limit_suspects(self, most: int) -> None:
        while len(self.peers.suspects) > most:
            address, _ = self.peers.suspects.popitem()
            self.news.append((logging.INFO, f"{address} is used again, since few others are left"))

    def keep_only(self, is_listed: Callable[[str], bool]) -> None:
        tables: list[dict[str, Any]] = [self.failures, self.hung, self.ejections.histories]
        tables += [self.peers.suspects, *(each.episodes for each in self.peers.measures.values())]
        for table in tables:
            for address in [each for each in table if not is_listed(each)]:
                del table[address]

    def _announce(self, level: int, line: str) -> None:
        self.has_changed = True
        self.news.append((level, line))
