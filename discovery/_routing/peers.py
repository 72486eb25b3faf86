"""Finding the instances that fail more than their peers, or are much slower.

Each attempt is judged twice: did it fail, and was it slow? An instance's first bad attempt opens an
*episode*, in which its attempts are compared with all its peers' over the same time. If chance
cannot explain the difference, the instance becomes a *suspect*. So a problem that all instances
have singles out none of them.

A suspect gets a trickle of attempts, and is cleared once those go as well as its peers' do.
"""

import enum
import math
from collections.abc import Callable

import attrs

CONVINCING = 12.0  # the log of a likelihood ratio, which chance reaches about once in a million
STRIKING = 3.0  # weaker evidence, at which `on_doubt` is called
MIN_BAD = 3
MAX_EPISODE = 64  # attempts. A difference that takes more to show is too slight to act on.

SLOW_FACTOR = 4.0  # an answer is slow at this many times the lower quartile of answer times
SLOW_MARGIN = 0.010  # seconds. A smaller difference may only be the distance to another zone.
QUARTILE_STEP = 0.02

MIN_PAUSE, MAX_PAUSE = 1.0, 8.0  # seconds between a suspect's attempts while they go badly
CREDIT = 0.2  # five attempts that go as well as the peers' clear a suspect


class Fault(enum.Enum):
    """Why an instance is avoided. The value completes a sentence that starts with its address."""

    FAILING = "fails more often than its peers"
    SLOW = "is much slower than its peers"
    HUNG = "has stopped answering"


@attrs.define
class Count:
    attempts: int = 0
    bad: int = 0

    def __sub__(self, other: "Count") -> "Count":
        return Count(self.attempts - other.attempts, self.bad - other.bad)

    @property
    def rate(self) -> float:
        return self.bad / self.attempts if self.attempts else 0.0

    @property
    def log_likelihood(self) -> float:
        """The log likelihood of these outcomes, if bad ones occur at their observed rate."""
        parts = (self.bad, self.attempts - self.bad)
        return sum(part * math.log(part / self.attempts) for part in parts if part)


class Measure:
    """One way in which an attempt can be bad, counted for all instances together."""

    def __init__(self) -> None:
        self.total = Count()
        self.episodes: dict[str, tuple[Count, Count]] = {}
        """By address: the total before its episode began, and its own count since then."""

    def add(self, address: str, is_bad: bool) -> float:
        """Count an attempt. Return the evidence against the instance, or 0 if this adds none."""
        total = self.total
        if is_bad and address not in self.episodes:
            self.episodes[address] = attrs.evolve(total), Count()
        total.attempts += 1
        total.bad += is_bad
        if address not in self.episodes:
            return 0.0
        before, own = self.episodes[address]
        own.attempts += 1
        own.bad += is_bad
        both = total - before
        peers = both - own
        if own.rate <= peers.rate or own.attempts >= MAX_EPISODE:
            del self.episodes[address]
        if not is_bad or own.bad < MIN_BAD or own.rate <= peers.rate:
            return 0.0
        return own.log_likelihood + peers.log_likelihood - both.log_likelihood


@attrs.define
class Suspect:
    fault: Fault
    since: float
    due_at: float
    """The earliest time for its next attempt."""
    total_before: Count
    """The count for all instances, by the measure of its fault, as of its last attempt."""
    peers_rate: float = 0.0
    debt: float = 1.0


class Peers:
    def __init__(self, on_doubt: Callable[[], None]) -> None:
        """`on_doubt` is called when the evidence against an instance begins to grow."""
        self.suspects: dict[str, Suspect] = {}
        self.measures = {Fault.FAILING: Measure(), Fault.SLOW: Measure()}
        self._failing, self._slow = self.measures.values()
        self._on_doubt = on_doubt
        self._quartile, self._slow_after = 0.0, math.inf

    def is_slow(self, delay: float | None) -> bool:
        return delay is not None and delay > self._slow_after

    def admits(self, address: str, now: float) -> bool:
        return address not in self.suspects or now >= self.suspects[address].due_at

    def began_trial(self, address: str, now: float) -> None:
        suspect = self.suspects[address]
        suspect.due_at = max(suspect.due_at, now + MIN_PAUSE)

    def ended(self, address: str, failed: bool, delay: float | None, now: float, size: int) -> bool:
        """Count an attempt, and return whether its instance became a suspect or was cleared.

        `size` is the number of instances in use.
        """
        is_slow = self.is_slow(delay)
        if suspect := self.suspects.get(address):
            if failed or suspect.fault is Fault.FAILING:
                self._try(suspect, failed, now)
            elif delay is not None:
                self._try(suspect, is_slow, now)
            if suspect.debt < CREDIT / 2:
                del self.suspects[address]
            return address not in self.suspects
        fault, evidence = Fault.FAILING, self._failing.add(address, failed)
        if not failed and delay is not None:  # an error's time says little, as it may come at once
            fault, evidence = Fault.SLOW, self._slow.add(address, is_slow)
            step = 1 + QUARTILE_STEP if delay > self._quartile else 1 - 3 * QUARTILE_STEP
            quartile = self._quartile = self._quartile * step or delay
            self._slow_after = max(quartile * SLOW_FACTOR, quartile + SLOW_MARGIN)
        if evidence < STRIKING:
            return False
        self._on_doubt()
        if evidence < CONVINCING or len(self.suspects) >= size // 2:  # the rest must bear the load
            return False
        for measure in self.measures.values():
            measure.episodes.pop(address, None)
        total = attrs.evolve(self.measures[fault].total)
        self.suspects[address] = Suspect(fault, now, now + MIN_PAUSE, total)
        return True

    def _try(self, suspect: Suspect, is_bad: bool, now: float) -> None:
        total = self.measures[suspect.fault].total
        if (peers := total - suspect.total_before).attempts:
            suspect.peers_rate, suspect.total_before = peers.rate, attrs.evolve(total)
        excess = is_bad - suspect.peers_rate
        suspect.debt = min(1.0, suspect.debt + excess - CREDIT)
        suspect.due_at = now + excess * min(max(MIN_PAUSE, now - suspect.since), MAX_PAUSE)
