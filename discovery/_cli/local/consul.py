"""A local Consul cluster."""

import json
from typing import Any

from .cluster import HOST, Cluster, Server
from .http import request


class ConsulCluster(Cluster):
    kind = program_name = "consul"

    def config(self, server: Server) -> dict[str, Any]:
        raft, serf = server.peer_ports
        others = [each for each in self.servers if each is not server]
        return {
            "node_name": server.name,
            "data_dir": str(server.folder),
            "server": True,
            "bootstrap_expect": self.size,
            "bind_addr": HOST,
            "client_addr": HOST,
            "ports": {"http": server.port, "server": raft, "serf_lan": serf}
            | {"serf_wan": -1, "dns": -1, "grpc": -1},
            "retry_join": [f"{HOST}:{each.peer_ports[1]}" for each in others],
            "retry_interval": "200ms",
            "performance": {"raft_multiplier": 1},
            "disable_update_check": True,
        }

    def configure(self, server: Server) -> None:
        path = server.folder.with_suffix(".json")
        path.write_text(json.dumps(self.config(server)))
        server.command = [self.program, "agent", f"-config-file={path}"]

    def is_ready(self, server: Server) -> bool:
        status, body = request(server.port, f"/v1/health/node/{server.name}?consistent")
        return status == 200 and b'"passing"' in body
