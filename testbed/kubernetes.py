"""A Kubernetes apiserver and its etcd, as their operator sees them."""

import http.client
import json
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import trustme

from discovery._cli import local
from discovery._cli.local.kubernetes import slices_in

from .cable import Listener
from .cluster import Server
from .etcd import Etcd
from .meddlers import http_reply, read_request

SLICES = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
LEASES = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces"


class Kubernetes(local.KubernetesCluster):
    """The user `app` has no rights until it is granted some."""

    server_class = Server
    etcd: Etcd
    servers: list[Server]  # type: ignore[assignment]

    def __init__(self, members: int = 1) -> None:
        super().__init__(Etcd(members))
        self.tokens["app"] = secrets.token_hex()
        self.client_ca = trustme.CA()

    @property
    def server(self) -> Server:
        return self.servers[0]

    def configure(self, server: local.Server) -> None:
        super().configure(server)
        self.client_ca.cert_pem.write_to_path(str(path := self.folder / "clients.pem"))
        server.command.append(f"--client-ca-file={path}")

    def url_for(
        self, user: str | Mapping[str, Any] = "admin", namespace: str = "", **cluster: Any
    ) -> str:
        """With a kubeconfig of its own. `user` is a name, or that file's fields for one."""
        path = self.folder / f"{secrets.token_hex(4)}.kubeconfig"
        fields = {"token": self.tokens[user]} if isinstance(user, str) else user
        self.write_kubeconfig(path, {"server": f"https://{self.server.address}", **cluster}, fields)
        return f"kubernetes://?kubeconfig={quote(str(path))}&namespace={namespace}"

    def get(self, path: str) -> Any:
        return json.loads(self.call("GET", path))

    def add_namespace(self, name: str) -> None:
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def delete_slice(self, name: str, namespace: str = "default") -> None:
        self.call("DELETE", f"{slices_in(namespace)}/{name}")

    def grant(self, namespace: str, resource: Mapping[str, list[str]], *verbs: str) -> None:
        metadata = {"name": resource["resources"][0]}
        role = {"metadata": metadata, "rules": [{**resource, "verbs": verbs}]}
        accounts = {"kind": "Group", "name": f"system:serviceaccounts:{namespace}"}
        binding = {"metadata": metadata, "subjects": [{"kind": "User", "name": "app"}, accounts]}
        self.call("POST", f"{RBAC}/{namespace}/roles", role)
        self.call(
            "POST",
            f"{RBAC}/{namespace}/rolebindings",
            binding | {"roleRef": {"kind": "Role", **metadata}},
        )

    def revoke(self, namespace: str) -> None:
        for kind in ("rolebindings", "roles"):
            self.call("DELETE", f"{RBAC}/{namespace}/{kind}")

    def stop(self) -> None:
        self.kill()

    def start(self) -> None:
        for server in (*self.etcd.servers, *self.servers):
            if server.frozen:
                server.thaw()
        self.etcd.start()
        for _ in range(0 if self.server.running else 3):
            self.touch()  # so that the first revision is older than the apiserver's history
        super().start()

    def wipe(self) -> None:
        self.kill()
        self.etcd.wipe()
        self.start()

    def touch(self) -> None:
        """Move the cluster's revision, as any write does."""
        self.etcd.put("unrelated", b"")

    @contextmanager
    def controller_manager(self, *flags: str) -> Iterator[Server]:
        """The real one, which makes slices from Services and Pods, and holds a Lease."""
        server = Server("controllers", self.folder / "controllers", 0, ())
        server.command = [
            str(Path(self.program).with_name("kube-controller-manager")),
            f"--kubeconfig={self.folder / 'kubeconfig'}",
            "--secure-port=0",
            "--controllers=endpointslice-controller",
            *flags,
        ]
        server.start()
        try:
            yield server
        finally:
            server.kill()


class KubernetesMeddler(Listener):
    """Forwards plain HTTP as the administrator, like `kubectl proxy`.

    `answer(method, url)` may return a whole reply, and `meddle(url, body)` another body.
    """

    def __init__(self, cluster: Kubernetes) -> None:
        super().__init__()
        self.url = cluster.url_for(server=f"http://{self.address}")
        self.muted = False
        self.requests: list[str] = []
        self.headers: list[dict[str, str]] = []
        self.downloaded = 0
        self.answer: Callable[[str, str], bytes | None] = lambda method, url: None
        self.meddle: Callable[[str, bytes], bytes | None] = lambda url, body: None
        self.rewrite: Callable[[str], str] = lambda url: url
        self._cluster = cluster

    def serve(self, client: socket.socket) -> None:
        tls = ssl.create_default_context(cafile=self._cluster.ca_file)
        plain = tls.wrap_socket(socket.socket(), server_hostname="127.0.0.1")
        with client.makefile("rb") as file, self.tracked(plain) as sock:
            sock.connect(("127.0.0.1", self._cluster.server.port))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upstream = http.client.HTTPConnection("127.0.0.1")
            upstream.sock, upstream.auto_open = sock, False
            while request := read_request(file):
                line, headers, body = request
                method, url, _ = line.split(" ")
                self.requests.append(f"{method} {url}")
                self.headers.append(dict(headers))
                if answer := self.answer(method, url):
                    client.sendall(answer)
                    continue
                del headers["Accept-Encoding"]
                login = {"Authorization": f"Bearer {self._cluster.tokens['admin']}"}
                upstream.request(method, self.rewrite(url), body, dict(headers) | login)
                with upstream.getresponse() as reply:
                    if "watch=" in url and reply.status == 200:
                        return self._stream(reply, client, sock)
                    body = reply.read()
                    self.downloaded += len(body)
                    date = [("Date", reply.headers["Date"])]
                    client.sendall(http_reply(reply.status, self.meddle(url, body) or body, date))
        return None

    def _stream(
        self, reply: http.client.HTTPResponse, client: socket.socket, upstream: socket.socket
    ) -> None:
        def end_with_the_client() -> None:
            with suppress(OSError):
                client.recv(1)
            with suppress(OSError):
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)

        client.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.spawn(end_with_the_client)
        try:
            for line in reply:
                if not self.muted:
                    self.downloaded += len(line)
                    client.sendall(b"%x\r\n%s\r\n" % (len(line), line))
            client.sendall(b"0\r\n\r\n")
        finally:
            client.shutdown(socket.SHUT_RDWR)
