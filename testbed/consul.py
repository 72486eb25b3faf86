"""A Consul cluster, as its operator sees it."""

import base64
import json
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from discovery._cli import local
from discovery._cli.local.http import request
from discovery.testing._waiting import eventually

from .cluster import RealCluster, Server


class Consul(RealCluster, local.ConsulCluster):
    def __init__(self, size: int = 1, **settings: Any) -> None:
        super().__init__(size)
        self.settings = settings
        self.headers: dict[str, str] = {}

    @classmethod
    def secured(cls, **settings: Any) -> "Consul":
        """With ACLs that deny by default. The operator's calls have every right."""
        root = str(uuid.uuid4())
        tokens = {"master": root, "agent": root}
        acl = {"enabled": True, "default_policy": "deny", "tokens": tokens}
        cluster = cls(acl=acl, primary_datacenter="dc1", **settings)
        cluster.headers = {"X-Consul-Token": root}
        return cluster

    def token(self, rules: str) -> Any:
        policy = {"Name": uuid.uuid4().hex, "Rules": rules}
        self.last_policy = json.loads(self.http("PUT", "/v1/acl/policy", policy))
        body = {"Policies": [{"ID": self.last_policy["ID"]}]}
        self.last_token = json.loads(self.http("PUT", "/v1/acl/token", body))
        return self.last_token["SecretID"]

    def is_ready(self, server: local.Server) -> bool:
        path = f"/v1/health/node/{server.name}?consistent"
        return b'"passing"' in request(server.port, path, headers=self.headers)[1]

    def config(self, server: local.Server) -> dict[str, Any]:
        return super().config(server) | self.settings

    def http(
        self, method: str, path: str, body: object = None, server: Server | None = None
    ) -> bytes:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        port = (server or self.server).port
        status, reply = request(port, path, method, data, self.headers, timeout=20)
        assert status == 200, (status, reply)
        return reply

    def query(self, path: str, server: Server | None = None) -> Any:
        return json.loads(self.http("GET", path, server=server))

    def transact(self, values: Mapping[Any, bytes | None]) -> None:
        operations = [
            {"KV": {"Verb": "delete", "Key": key}}
            if value is None
            else {"KV": {"Verb": "set", "Key": key, "Value": base64.b64encode(value).decode()}}
            for key, value in values.items()
        ]
        self.http("PUT", "/v1/txn", operations)

    def add_instance(
        self,
        name: str,
        id: str,
        port: int = 80,
        node: str = "outside",
        checks: Iterable[object] = (),
        **fields: object,
    ) -> None:
        service = {"ID": id, "Service": name, "Port": port, **fields}
        body = {"Node": node, "Address": "127.0.0.1", "Service": service, "Checks": list(checks)}
        self.http("PUT", "/v1/catalog/register", body)

    def remove_instance(self, name: str, id: str) -> None:
        self.http("PUT", "/v1/catalog/deregister", {"Node": "outside", "ServiceID": id})

    def rename_instance(self, old: str, new: str, id: str) -> None:
        self.add_instance(new, id)

    def delete_tree(self, prefix: str) -> None:
        self.http("DELETE", f"/v1/kv/{prefix}?recurse")

    def remove_registered(self, name: str, id: str) -> None:
        self.http("PUT", f"/v1/agent/service/deregister/{name}:{id}")

    def version(self, name: str) -> list[int]:
        """It grows with each write that would wake anyone's watch of the service."""
        entries = self.query(f"/v1/health/service/{name}")
        return [part["ModifyIndex"] for e in entries for part in (e["Service"], *e["Checks"])]

    def expire_session(self, session: str) -> None:
        self.http("PUT", f"/v1/session/destroy/{session}")

    def leader(self) -> Server:
        def find() -> Server | None:
            address = self.query("/v1/status/leader")
            running = (server for server in self.servers if server.running)
            return next((s for s in running if address.endswith(f":{s.peer_ports[0]}")), None)

        return eventually(find)
