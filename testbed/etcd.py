"""An etcd cluster, as its operator sees it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grpc
from etcd3 import etcdrpc

from discovery._cli import local
from discovery.testing._waiting import eventually

from .cluster import RealCluster, Server


class Etcd(RealCluster, local.EtcdCluster):
    def __init__(self, size: int = 1, flags: Sequence[str] = (), tls: bool = False) -> None:
        """With `tls`, a single server also listens at `tls_url`. `flags` name its certificate."""
        super().__init__(size)
        self.tls_url = f"etcd+https://127.0.0.1:{self.port()}" if tls else ""
        self.flags = ["--bcrypt-cost=4", *flags]
        self.secured = False

    def configure(self, server: local.Server) -> None:
        super().configure(server)
        server.command += self.flags
        if self.tls_url:
            urls = f"http://{server.address},{self.tls_url.removeprefix('etcd+')}"
            server.command.append(f"--listen-client-urls={urls}")

    def kill(self) -> None:
        # Before 3.4.21 and 3.5.5, a single member answers a write before it is in its log. A
        # quorum read waits for that.
        if len(self.servers) == 1 and self.servers[0].running:
            self.is_ready(self.server)
        super().kill()

    def secure(self, **grants: Iterable[tuple[str, str]]) -> None:
        """Turn auth on. Each keyword is a user with the password `pw`, and its (right, prefix)s."""
        for user, rights in {"root": (), **grants}.items():
            self.call("Auth", "UserAdd", etcdrpc.AuthUserAddRequest(name=user, password="pw"))
            self.call("Auth", "RoleAdd", etcdrpc.AuthRoleAddRequest(name=user))
            self.call(
                "Auth", "UserGrantRole", etcdrpc.AuthUserGrantRoleRequest(user=user, role=user)
            )
            for right, prefix in rights:
                self.grant(user, right, prefix)
        self.call("Auth", "AuthEnable", etcdrpc.AuthEnableRequest())
        self.secured = True

    def grant(self, role: str, right: str, prefix: str) -> None:
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        permission = {"permType": right, "key": prefix.encode(), "range_end": end.encode()}
        request = etcdrpc.AuthRoleGrantPermissionRequest(name=role, perm=permission)
        self.call("Auth", "RoleGrantPermission", request)

    def revoke(self, role: str, prefix: str) -> None:
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        request = etcdrpc.AuthRoleRevokePermissionRequest(role=role, key=prefix, range_end=end)
        self.call("Auth", "RoleRevokePermission", request)

    def url_for(self, user: str, password: str = "pw") -> str:
        return self.url.replace("://", f"://{user}:{password}@")

    def channel(self, server: Server | None = None) -> grpc.Channel:
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        return grpc.insecure_channel((server or self.server).address, options)

    def call(self, stub: str, method: str, message: Any, server: Server | None = None) -> Any:
        with self.channel(server) as channel:
            metadata = []
            if self.secured:
                login = etcdrpc.AuthenticateRequest(name="root", password="pw")
                metadata = [("token", etcdrpc.AuthStub(channel).Authenticate(login, 10).token)]
            send = getattr(getattr(etcdrpc, f"{stub}Stub")(channel), method)
            return send(message, timeout=10, metadata=metadata)

    def transact(self, values: Mapping[Any, bytes | None]) -> Any:
        operations = []
        for key, value in values.items():
            key = key if isinstance(key, bytes) else key.encode()
            if value is None:
                operations.append({"request_delete_range": {"key": key}})
            else:
                operations.append({"request_put": {"key": key, "value": value}})
        return self.call("KV", "Txn", etcdrpc.TxnRequest(success=operations)).header.revision

    def add_instance(self, name: str, id: str, port: int = 80) -> None:
        self.put(f"/services/{name}/{id}", f"127.0.0.1:{port}".encode())

    def remove_instance(self, name: str, id: str) -> None:
        self.delete(f"/services/{name}/{id}")

    remove_registered = remove_instance

    def rename_instance(self, old: str, new: str, id: str) -> None:
        self.transact({f"/services/{old}/{id}": None, f"/services/{new}/{id}": b"127.0.0.1:80"})

    def delete_tree(self, prefix: str) -> None:
        request = etcdrpc.DeleteRangeRequest(
            key=prefix.encode(), range_end=prefix.encode() + b"\xff"
        )
        self.call("KV", "DeleteRange", request)

    def fill(self, values: Mapping[str, bytes]) -> None:
        items = list(values.items())
        for start in range(0, len(items), 100):
            self.transact(dict(items[start : start + 100]))

    def get(self, key: str) -> Any:
        rows = self.call("KV", "Range", etcdrpc.RangeRequest(key=key.encode())).kvs
        return rows[0] if rows else None

    def revision(self) -> Any:
        return self.call("KV", "Range", etcdrpc.RangeRequest(key=b"x")).header.revision

    def version(self, name: str) -> list[int]:
        start = f"/services/{name}/".encode()
        rows = self.call("KV", "Range", etcdrpc.RangeRequest(key=start, range_end=start + b"\xff"))
        return [row.mod_revision for row in rows.kvs]

    def compact(self) -> None:
        message = etcdrpc.CompactionRequest(revision=self.revision(), physical=True)
        self.call("KV", "Compact", message)

    def expire_session(self, session: str) -> None:
        self.call("Lease", "LeaseRevoke", etcdrpc.LeaseRevokeRequest(ID=int(session, 16)))

    def member_status(self, server: Server) -> Any:
        return self.call("Maintenance", "Status", etcdrpc.StatusRequest(), server)

    def leader(self) -> Server:
        def find() -> Server | None:
            for server in self.servers:
                status = self.member_status(server) if server.running else None
                if status and status.leader == status.header.member_id:
                    return server
            return None

        return eventually(find)
