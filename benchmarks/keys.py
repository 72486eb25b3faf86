"""Reading a configuration, and an update beside the same two calls of the bare clients."""

import contextlib
import functools
import threading
import timeit
from collections.abc import Callable
from typing import Any

import consul
import etcd3

import discovery

from .bench import Bench
from .locks import PEERS
from .results import Series

READ, UPDATE = "config.value, ns", "an uncontended update, ms"
PLAIN = "an attribute under a lock"


class _Guarded:
    def __init__(self) -> None:
        self._lock, self._value = threading.Lock(), object()

    @property
    def value(self) -> object:
        with self._lock:
            return self._value


def run(bench: Bench) -> None:
    with discovery.Client("memory://bench-keys") as client:
        subjects = {"discovery": client.watch_config("app/"), PLAIN: _Guarded()}
        timers = {who: timeit.Timer("it.value", globals={"it": it}) for who, it in subjects.items()}
        _compare(bench, Series(READ, "any", "", 1), timers, 50_000, 1e9)
    for registry in bench.registries("etcd", "consul", own=True):
        host, _, port = registry.url.partition("://")[2].rpartition(":")
        with discovery.Client(registry.url) as client, contextlib.ExitStack() as stack:
            client.write({"ours": "0", "theirs": "0"})
            theirs: Callable[[], None]
            if registry.kind == "etcd":
                bare = etcd3.client(host, int(port), grpc_options=[("grpc.enable_http_proxy", 0)])
                theirs = functools.partial(_by_etcd3, stack.enter_context(bare))
            else:
                theirs = functools.partial(_by_consul, consul.Consul(host, int(port)))
            ours = functools.partial(client.update, "ours", _increment)
            timers = {"discovery": timeit.Timer(ours), PEERS[registry.kind]: timeit.Timer(theirs)}
            _compare(bench, Series(UPDATE, registry.kind, "", 1), timers, 20, 1e3)


def _compare(
    bench: Bench, series: Series, timers: dict[str, timeit.Timer], number: int, scale: float
) -> None:
    for timer in timers.values():
        timer.timeit(1)
    for _ in bench.rounds(f"{series.backend}: {series.measure}"):
        seconds = dict.fromkeys(timers, 0.0)
        for contender in [each for _ in range(10) for each in bench.shuffled(list(timers))]:
            seconds[contender] += timers[contender].timeit(number) / (10 * number)
        for contender, each in seconds.items():
            bench.results.add(series._replace(contender=contender), each, scale)


def _increment(old: bytes | None) -> str:
    return str(int(old or 0) + 1)


def _by_etcd3(client: Any) -> None:
    value, found = client.get("theirs")
    unchanged = client.transactions.mod("theirs") == found.mod_revision
    put = client.transactions.put("theirs", _increment(value))
    assert client.transaction([unchanged], [put], [])[0]


def _by_consul(client: Any) -> None:
    _, found = client.kv.get("theirs", consistency="consistent")
    assert client.kv.put("theirs", _increment(found["Value"]), cas=found["ModifyIndex"])
