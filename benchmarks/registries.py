"""The writer's side: filling and changing services, in a scratch space that is cleaned up."""

import abc
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import attrs
import msgspec
import psutil

from discovery import Instance
from discovery._connection import load_backend
from discovery.backend import Record, encode_record
from discovery_backends.consul.api import Request
from discovery_backends.consul.services import check_id, own_meta, service_id
from discovery_backends.etcd.keys import key_range
from discovery_backends.etcd.messages import etcdrpc
from testbed.consul import Consul
from testbed.etcd import Etcd

Ports = Mapping[int, int | None]  # by an instance's number; None removes it

SAMPLE = Record(
    Instance("sample", "host", 1, tags=["v2"], meta={"zone": "eu-1a", "version": "1.4.2"}),
    incarnation=1798177355825660845,
)
_VALUE = encode_record(SAMPLE).replace(b"host:1", b"%b:%d")


def id_of(number: int) -> str:
    return f"web-{number:07}"


def host_of(number: int) -> str:
    return f"10.{number >> 16 & 255}.{number >> 8 & 255}.{number & 255}"


@attrs.frozen
class Place:
    """What a contender is told to watch."""

    url: str
    root: str
    service: str
    ca_file: str | None = None


@attrs.frozen
class Written:
    """How a contender can tell that it has a write."""

    id: str
    port: int
    sent_at: float


class Registry(abc.ABC):
    """`cluster` is the servers, if they are the benchmark's own to break and to measure."""

    kind: ClassVar[str]
    per_transaction: ClassVar[int] = 100

    def __init__(self, url: str, cluster: Any = None) -> None:
        self.url, self.cluster = url, cluster
        self.scratch = f"discovery-bench-{secrets.token_hex(4)}"
        self.backend = load_backend(url, {"ttl": 180})
        self.connection: Any = self.backend.connect(self.backend.endpoints[0])
        self._serial = itertools.count()

    @property
    def is_plain(self) -> bool:
        """Whether a host and a port are all that it takes, which is all that peers are given."""
        url = self.backend.settings.url
        return self.backend.endpoints[0].transport == "http" and not (url.username or url.query)

    def new_service(self, size: int) -> Place:
        place = Place(self.url, f"/{self.scratch}", f"{self.scratch}-{next(self._serial)}")
        for send in self.prepare(place, dict.fromkeys(range(size), 80)):
            send()
        return place

    def change(self, place: Place, size: int, count: int = 1) -> Written:
        """Move `count` instances, one after the other, to a port that none has had of late."""
        # The count of ports is a prime, or an instance could be given the port that it has.
        moves = [(n % size, 1024 + n % 59_999) for n in itertools.islice(self._serial, count)]
        steps = [dict(moves[n : n + size]) for n in range(0, count, size)]
        sends = [send for step in steps for send in self.prepare(place, step)]
        sent_at = time.monotonic()
        for send in sends:
            send()
        return Written(id_of(moves[-1][0]), moves[-1][1], sent_at)

    def prepare(self, place: Place, ports: Ports) -> list[Callable[[], object]]:
        """Transactions that are ready to be sent, so that making them is not timed."""
        items, step = list(ports.items()), self.per_transaction
        return [
            self._transaction(place, dict(items[n : n + step])) for n in range(0, len(items), step)
        ]

    def write_through(self, endpoint: int) -> None:
        self.connection.close()
        self.connection = self.backend.connect(self.backend.endpoints[endpoint])

    def write_elsewhere(self) -> None:
        self.connection.put(f"{self.scratch}/unrelated", b"%d" % next(self._serial))

    def server_cpu(self) -> float | None:
        if self.cluster is None:
            return None
        servers = (psutil.Process(server.process.pid) for server in self.cluster.servers)
        return sum(sum(server.cpu_times()[:2]) for server in servers)

    def clean(self) -> None:
        self._remove_services()
        self.connection.delete(f"{self.scratch}/unrelated")

    @abc.abstractmethod
    def _transaction(self, place: Place, ports: Ports) -> Callable[[], object]: ...

    @abc.abstractmethod
    def _remove_services(self) -> None: ...


def _rows(place: Place, ports: Ports) -> dict[str, bytes | None]:
    return {
        f"{place.root}/{place.service}/{id_of(n)}": _VALUE % (host_of(n).encode(), p) if p else None
        for n, p in ports.items()
    }


class EtcdRegistry(Registry):
    kind = "etcd"

    def _transaction(self, place: Place, ports: Ports) -> Callable[[], object]:
        request = etcdrpc.TxnRequest(
            success=[
                {"request_put": {"key": key.encode(), "value": value}}
                if value
                else {"request_delete_range": {"key": key.encode()}}
                for key, value in _rows(place, ports).items()
            ]
        )
        return lambda: self.connection._channel.call("KV/Txn", request)

    def _remove_services(self) -> None:
        start, end = key_range(f"/{self.scratch}/")
        request = etcdrpc.DeleteRangeRequest(key=start, range_end=end)
        self.connection._channel.call("KV/DeleteRange", request)


class ConsulRegistry(Registry):
    """Its services are in the catalog only, with a check each, on a node that does not exist."""

    kind = "consul"
    per_transaction = 32  # of 64 operations

    def new_service(self, size: int) -> Place:
        self._put("/v1/catalog/register", {"Node": self.scratch, "Address": "192.0.2.1"})
        return super().new_service(size)

    def _transaction(self, place: Place, ports: Ports) -> Callable[[], object]:
        operations = []
        for number, port in ports.items():
            key = place.service, id_of(number)
            service = {
                "ID": service_id(key),
                "Service": place.service,
                "Address": host_of(number),
                "Port": port,
                "Tags": SAMPLE.instance.tags,
                "Meta": {**SAMPLE.instance.meta, **own_meta(SAMPLE)},
                "Weights": {"Passing": 1, "Warning": 1},
            }
            check = {"Node": self.scratch, "CheckID": check_id(key), "ServiceID": service_id(key)}
            operations += [
                {"Service": {"Verb": "set", "Node": self.scratch, "Service": service}},
                {"Check": {"Verb": "set", "Check": {**check, "Name": "up", "Status": "passing"}}},
            ]
        return lambda: self._put("/v1/txn", operations)

    def _remove_services(self) -> None:
        self._put("/v1/catalog/deregister", {"Node": self.scratch})

    def _put(self, path: str, body: object) -> None:
        api, right = self.connection._api, f"node:write and service:write on {self.scratch}*"
        api.send_all([Request("PUT", path, right, api.datacenter, msgspec.json.encode(body))])


class MemoryRegistry(Registry):
    kind = "memory"

    def _transaction(self, place: Place, ports: Ports) -> Callable[[], object]:
        rows = _rows(place, ports)
        return lambda: self.connection.store.commit(rows)

    def _remove_services(self) -> None:
        self.connection.store.wipe()


KINDS: dict[str, type[Registry]] = {
    "etcd": EtcdRegistry,
    "consul": ConsulRegistry,
    "memory": MemoryRegistry,
}


@contextlib.contextmanager
def open_registry(
    kind: str, url: str | None = None, nodes: int = 1, connections: int = 2000
) -> Iterator[Registry]:
    """The user's registry at `url`, or else servers that are started for the occasion."""
    with contextlib.ExitStack() as stack:
        cluster = None
        if url is None and kind == "memory":
            url = f"memory://{secrets.token_hex(4)}"
        elif url is None:
            roomy = {
                "http_max_conns_per_client": connections
            }  # all watchers share one address here
            servers = Etcd(nodes) if kind == "etcd" else Consul(nodes, limits=roomy)
            cluster = stack.enter_context(servers)
            url = cluster.url
        registry = KINDS[kind](url, cluster)
        stack.callback(lambda: registry.connection.close())
        if cluster is None:
            stack.callback(registry.clean)
        try:
            yield registry
        except BaseException:
            time.sleep(1)  # a write that was cut short must not land after the clean-up
            raise
