"""What a competent user writes instead: list, watch from that revision, and start over on errors.

Each keeps the decoded JSON in a dict, backs off, and tries the next endpoint.
"""

import abc
import base64
import contextlib
import itertools
import json
import os
import queue
import subprocess
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import consul.std
import etcd3.watch
import etcd3gw

from discovery._cli.local.cluster import find_program

from .contender import Contender, Discovery
from .registries import Place

TIMEOUT = 5
WAIT = 10  # the library's default ttl, so that all have the same time to notice silence

# In python3-etcd3 0.13.0 a missing import keeps every error from the callback. Give it its due.
etcd3.watch.six = types.SimpleNamespace(itervalues=dict.values)


class Peer(Contender):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.endpoints = place.url.partition("://")[2].strip("/").split(",")
        self.instances: dict[str, Any] = {}
        self.closed = False

    def start(self) -> None:
        threading.Thread(target=self._loop, name=self.name, daemon=True).start()

    def close(self) -> None:
        self.closed = True

    @abc.abstractmethod
    def watch(self, host: str, port: int) -> None:
        """Return or raise when the watch has failed."""

    def _loop(self) -> None:
        pause = 0.05
        for endpoint in itertools.cycle(self.endpoints):
            host, _, port = endpoint.rpartition(":")
            with contextlib.suppress(Exception):
                self.watch(host, int(port))
            if self.closed:
                return
            self.complain()
            time.sleep(pause)
            pause = min(2 * pause, 1.0)


class Command(Peer):
    """A peer that reads lines of JSON from a program."""

    process: "subprocess.Popen[bytes] | None" = None

    def lines(self, *command: str) -> Iterator[Any]:
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe) as self.process:
            assert self.process.stdout and self.process.stderr
            errors = [self.process.stderr]
            threading.Thread(target=self._read, args=errors, name="stderr", daemon=True).start()
            try:
                yield from map(json.loads, self.process.stdout)
            finally:
                self.process.kill()

    def close(self) -> None:
        super().close()
        if self.process:
            self.process.kill()

    def _read(self, errors: IO[bytes]) -> None:
        with contextlib.suppress(ValueError):  # closed
            for _ in errors:
                self.complain()


class EtcdPeer(Peer):
    @property
    def prefix(self) -> str:
        return f"{self.place.root}/{self.place.service}/"

    def port_of(self, id: str) -> int | None:
        record = self.instances.get(self.prefix + id)
        return int(record["Addr"].rpartition(":")[2]) if record else None


class PythonEtcd3(EtcdPeer):
    name = "python-etcd3"

    def watch(self, host: str, port: int) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.keepalive_time_ms", WAIT * 1000),
            ("grpc.http2.ping_timeout_ms", TIMEOUT * 1000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        ca_file = self.place.ca_file
        with etcd3.client(host, port, ca_file, timeout=TIMEOUT, grpc_options=options) as client:
            reply = client.get_prefix_response(self.prefix)
            self.instances = {kv.key.decode(): json.loads(kv.value) for kv in reply.kvs}
            self.heard()
            after = reply.header.revision + 1
            client.add_watch_prefix_callback(self.prefix, self._callback, start_revision=after)
            raise self._errors.get()

    def _callback(self, response: Any) -> None:
        if isinstance(response, Exception):
            self._errors.put(response)
            return
        for event in response.events:
            if isinstance(event, etcd3.events.PutEvent):
                self.instances[event.key.decode()] = json.loads(event.value)
            else:
                self.instances.pop(event.key.decode(), None)
        self.heard()


class Etcd3gw(EtcdPeer):
    name = "etcd3gw"

    def watch(self, host: str, port: int) -> None:
        client: Any = etcd3gw.client(host, port, timeout=TIMEOUT, api_path="/v3/")
        rows = client.get_prefix(self.prefix)
        self.instances = {kv["key"].decode(): json.loads(value) for value, kv in rows}
        self.heard()
        after = max(int(kv["mod_revision"]) for _, kv in rows) + 1
        for event in client.watch_prefix(self.prefix, start_revision=after)[0]:
            if event.get("type") == "DELETE":
                self.instances.pop(event["kv"]["key"].decode(), None)
            else:
                self.instances[event["kv"]["key"].decode()] = json.loads(event["kv"]["value"])
            self.heard()


class Etcdctl(Command, EtcdPeer):
    name = "etcdctl watch"

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        beside_etcd = Path(os.environ.get("ETCD_BIN", "")).with_name("etcdctl")
        self._program = str(beside_etcd) if beside_etcd.exists() else find_program("etcdctl")

    def watch(self, host: str, port: int) -> None:
        endpoints = ",".join(self.endpoints)  # it fails over by itself
        etcdctl = self._program, f"--endpoints={endpoints}", "--write-out=json"
        (reply,) = self.lines(*etcdctl, "get", "--prefix", self.prefix)
        self.instances = {_text(kv["key"]): json.loads(_text(kv["value"])) for kv in reply["kvs"]}
        self.heard()
        after = f"--rev={reply['header']['revision'] + 1}"
        for reply in self.lines(*etcdctl, "watch", after, "--prefix", self.prefix):
            for event in reply["Events"]:
                key = _text(event["kv"]["key"])
                if event.get("type"):
                    self.instances.pop(key, None)
                else:
                    self.instances[key] = json.loads(_text(event["kv"]["value"]))
            self.heard()


def _text(encoded: str) -> str:
    return base64.b64decode(encoded).decode()


class ConsulPeer(Peer):
    def replace(self, entries: list[Any]) -> None:
        self.instances = {entry["Service"]["ID"]: entry["Service"] for entry in entries}
        self.heard()

    def port_of(self, id: str) -> int | None:
        service = self.instances.get(f"{self.place.service}:{id}")
        return service["Port"] if service else None


class PyConsul(ConsulPeer):
    name = "py-consul"

    def watch(self, host: str, port: int) -> None:
        client, index = consul.std.Consul(host, port, connections_timeout=TIMEOUT), 0
        while not self.closed:
            latest, entries = client.health.service(
                self.place.service, index=index, wait=f"{WAIT}s", passing=True
            )
            index = int(latest) if int(latest) >= index else 0
            self.replace(entries)


class ConsulWatch(Command, ConsulPeer):
    name = "consul watch"

    def watch(self, host: str, port: int) -> None:
        what = "-type=service", f"-service={self.place.service}", "-passingonly=true"
        command = find_program("consul"), "watch", f"-http-addr={host}:{port}", *what
        for entries in self.lines(*command, "-shell=false", "cat"):
            self.replace(entries)


# The second of each is the bare client that the targets refer to.
CONTENDERS: dict[str, list[type[Contender]]] = {
    "etcd": [Discovery, PythonEtcd3, Etcd3gw, Etcdctl],
    "consul": [Discovery, PyConsul, ConsulWatch],
    "memory": [Discovery],
}
