"""Callers and instances in simulated time, so that minutes of traffic take a moment."""

import heapq
import itertools
import random
import types
from typing import NamedTuple

from discovery import Balancer, Instance, Snapshot, State
from discovery._routing.supply import Supply
from discovery.backend import Service

NEVER = float("inf")


class FixedService(Supply):
    """Instances that no registry lists. Each keyword is a host, with its instance's fields."""

    status = types.SimpleNamespace(skipped=0, age=0, state=State.LIVE)

    def __init__(self, **hosts):
        super().__init__(Service("api"))
        self._supply, self.closed = self, False
        self.list(**hosts)

    def list(self, **hosts):
        self._listed = Snapshot({h: Instance("api", h, 80, **f) for h, f in hosts.items()}, 1)

    def snapshot(self, max_age, wait_until):
        return self._listed

    latest = await_first_sync = stand_ins = remember_for = lambda self, *arguments: None


class Call(NamedTuple):
    at: float
    host: str
    seconds: float
    status: int


class Simulation:
    """`serve(host)` gives a request's seconds and status. Each thread pauses between calls."""

    def __init__(self, clock, hosts, threads=8, pause=0.02, seed=0, **rules):
        hosts = hosts if isinstance(hosts, dict) else {host: {} for host in hosts}
        self.clock, self.pause, self.random = clock, pause, random.Random(seed)
        self.service = FixedService(**hosts)
        self.balancer = Balancer(self.service, **rules)
        turns = self.balancer._traffic.get()._turns  # these would start where chance has it
        turns.default_factory = lambda: itertools.count(seed)
        self.key = lambda: None
        self._order = itertools.count()
        self._events = [(clock.now, next(self._order), None, 0) for _ in range(threads)]

    def quick(self, seconds=0.005):
        return self.random.lognormvariate(0, 0.4) * seconds

    @property
    def stuck(self):
        return sum(at == NEVER for at, *_ in self._events)

    def release(self):
        """The requests that hang are answered."""
        self._events = sorted(
            (self.clock.now if e[0] == NEVER else e[0], *e[1:]) for e in self._events
        )

    def run(self, seconds, serve):
        calls, until = [], self.clock.now + seconds
        while self._events[0][0] < until:
            self.clock.now, _, attempt, status = heapq.heappop(self._events)
            if attempt:
                attempt.succeed() if status == 200 else attempt.fail(eject=status == 503)
                attempt, wait = None, self.pause
            else:
                attempt = self.balancer.attempt(self.balancer.select(self.key()))
                wait, status = serve(attempt.instance.host)
                calls.append(Call(self.clock.now, attempt.instance.host, wait, status))
            heapq.heappush(
                self._events, (self.clock.now + wait, next(self._order), attempt, status)
            )
        self.clock.now = until
        return calls


def share(calls, hosts):
    return sum(call.host in hosts for call in calls) / len(calls)
