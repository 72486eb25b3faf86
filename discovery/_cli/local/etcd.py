"""A local etcd cluster."""

from .cluster import HOST, Cluster, Server
from .http import request


class EtcdCluster(Cluster):
    kind = program_name = "etcd"

    def peer_url(self, server: Server) -> str:
        return f"http://{HOST}:{server.peer_ports[0]}"

    def configure(self, server: Server) -> None:
        peers = ",".join(f"{each.name}={self.peer_url(each)}" for each in self.servers)
        server.command = [
            self.program,
            f"--name={server.name}",
            f"--data-dir={server.folder}",
            f"--listen-client-urls=http://{server.address}",
            f"--advertise-client-urls=http://{server.address}",
            f"--listen-peer-urls={self.peer_url(server)}",
            f"--initial-advertise-peer-urls={self.peer_url(server)}",
            f"--initial-cluster={peers}",
            "--heartbeat-interval=50",
            "--election-timeout=500",
        ]

    def is_ready(self, server: Server) -> bool:
        return request(server.port, "/health")[0] == 200
