"""A local Kubernetes apiserver on an etcd of its own. It has no controller and no node."""

import json
import secrets
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from discovery import Unavailable

from .cluster import HOST, Cluster, Server
from .etcd import EtcdCluster
from .http import request


class KubernetesCluster(Cluster):
    kind = "kubernetes"
    program_name = "kube-apiserver"

    def __init__(self, etcd: EtcdCluster) -> None:
        """Start `etcd` as the apiserver's storage. It is removed together with this cluster."""
        super().__init__()
        self.etcd = self._cleanup.enter_context(etcd)
        self.tokens = {"admin": secrets.token_hex()}
        """Each user's bearer token, by user name. Only `admin` has any rights to begin with."""
        self.ca_file = self.folder / "apiserver.crt"  # the apiserver's certificate is self-signed

    @property
    def url(self) -> str:
        return f"kubernetes://?kubeconfig={quote(str(self.folder / 'kubeconfig'))}"

    def configure(self, server: Server) -> None:
        users, key = self.folder / "users.csv", self.ca_file.with_suffix(".key")
        groups = {"admin": "system:masters"}
        lines = (f"{t},{user},{user},{groups.get(user, '')}\n" for user, t in self.tokens.items())
        users.write_text("".join(lines))
        self.write_kubeconfig(
            self.folder / "kubeconfig",
            {"server": f"https://{server.address}"},
            {"token": self.tokens["admin"]},
        )
        server.command = [
            self.program,
            "--etcd-servers=" + ",".join(f"http://{each.address}" for each in self.etcd.servers),
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={server.port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={users}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer=https://{HOST}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
        ]

    def write_kubeconfig(
        self, path: Path, cluster: Mapping[str, Any], user: Mapping[str, Any]
    ) -> None:
        cluster = {"certificate-authority": str(self.ca_file), **cluster}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": user}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        path.write_text(json.dumps(document))

    def is_ready(self, server: Server) -> bool:
        try:
            return bool(self.call("GET", "/readyz"))
        except (Unavailable, OSError):  # OSError: it has not written its certificate yet
            return False

    def call(self, method: str, path: str, body: object = None) -> bytes:
        """Call the API as `admin`. PATCH creates or replaces an object, as `kubectl apply` does."""
        headers = {"Authorization": f"Bearer {self.tokens['admin']}"}
        if method == "PATCH":
            path += "?fieldManager=local&force=true"
            headers["Content-Type"] = "application/apply-patch+yaml"
        data = None if body is None else json.dumps(body).encode()
        tls = ssl.create_default_context(cafile=self.ca_file)
        status, reply = request(self.servers[0].port, path, method, data, headers, 10.0, tls)
        if status not in (200, 201):
            raise Unavailable(f"{method} {path} gave {status} {reply[:500]!r}")
        return reply

    def put_slice(self, service: str, name: str, namespace: str = "default", **fields: Any) -> None:
        """Write an EndpointSlice. Its `addressType` defaults to FQDN, which allows loopback."""
        body = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "FQDN",
        }
        self.call("PATCH", f"{slices_in(namespace)}/{name}", body | fields)

    def add_instance(self, name: str, id: str, port: int = 80) -> None:
        endpoint = {"addresses": [HOST], "targetRef": {"kind": "Pod", "name": id}}
        self.put_slice(name, f"{name}.{id}", endpoints=[endpoint], ports=[{"port": port}])

    def remove_instance(self, name: str, id: str) -> None:
        self.call("DELETE", f"{slices_in('default')}/{name}.{id}")


def slices_in(namespace: str) -> str:
    return f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
