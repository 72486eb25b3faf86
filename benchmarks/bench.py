"""One run: how much it does, and where its samples go."""

import contextlib
import random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import attrs

from .checkpoint import Checkpoint
from .contender import Contender
from .peers import CONTENDERS
from .registries import Place, Registry, open_registry
from .worker import RemoteWorker, Worker

T = TypeVar("T")


@attrs.frozen
class Scale:
    rounds: int
    sizes: Sequence[int]
    writes: int
    """For the delay, per round. Consul gets fewer as its replies grow."""
    burst: int
    watchers: Sequence[int]
    idle_seconds: float
    load_seconds: float
    """In a full run, as long as one of Consul's blocking queries."""
    events: int


FULL = Scale(5, (100, 1_000, 10_000, 100_000), 300, 20_000, (1, 10, 50, 200), 55, 26, 1_000_000)
QUICK = Scale(1, (100, 1_000), 60, 5_000, (1, 10), 3, 2, 20_000)


class Bench:
    def __init__(
        self, scale: Scale, kinds: Sequence[str], urls: Mapping[str, str], checkpoint: Checkpoint
    ) -> None:
        self.scale, self.kinds, self.urls = scale, kinds, urls
        self.checkpoint, self.results = checkpoint, checkpoint.results
        self._started = time.monotonic()
        self._random = random.Random(0)

    def say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)

    def own_kinds(self, *kinds: str) -> list[str]:
        """Those of these kinds that take part on servers of our own, rather than the user's."""
        return [kind for kind in self.kinds if kind in kinds and kind not in self.urls]

    def registries(self, *kinds: str, own: bool = False) -> Iterator[Registry]:
        """Each of these kinds that takes part. `own` leaves out the user's, for rough work."""
        taking_part = [kind for kind in self.kinds if kind in kinds]
        for kind in self.own_kinds(*kinds) if own else taking_part:
            with open_registry(kind, self.urls.get(kind)) as registry:
                if kind != "memory":
                    with contextlib.suppress(Exception):  # it may need rights of its own
                        self.results.about[kind] = registry.connection.version()[0]
                yield registry

    def rounds(self, what: str, most: int | None = None) -> Iterator[int]:
        count = min(self.scale.rounds, most or self.scale.rounds)
        for number in range(count):
            self.say(f"{what}, round {number + 1} of {count}")
            yield number

    def sizes(self, registry: Registry) -> list[int]:
        most = 100_000 if registry.kind == "etcd" and registry.cluster else 10_000
        return [size for size in self.scale.sizes if size <= most]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self._random.sample(items, len(items))


def contenders(registry: Registry) -> list[type[Contender]]:
    return CONTENDERS[registry.kind][: None if registry.is_plain else 1]


def hire(contender: type[Contender], place: Place, count: int = 1) -> "contextlib.closing[Worker]":
    make = Worker if place.url.startswith("memory") else RemoteWorker
    return contextlib.closing(make(contender, place, count))
