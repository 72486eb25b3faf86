"""Each kind of registry as an operator sees it, by ways that do not go through the library."""

import base64
import json
import shutil
import uuid

import grpc
from etcd3 import etcdrpc

from discovery._loader import load_backend
from discovery._local import ConsulCluster, EtcdCluster
from discovery._local.http import request

from .waiting import eventually


class Real:
    """What can be done to the processes of either kind."""

    @property
    def server(self):
        """One that is up."""
        return next(server for server in self.servers if server.running)

    def url_of(self, *servers):
        return f"{self.kind}://" + ",".join(server.address for server in servers)

    def followers(self):
        leader = self.leader()
        return [server for server in self.servers if server is not leader and server.running]

    def put(self, key, value):
        self.transact({key: value})

    def delete(self, key):
        self.transact({key: None})

    def stop(self):
        self.kill()

    def wipe(self):
        self.kill()
        for server in self.servers:
            shutil.rmtree(server.folder)
        self.start()

    def back_up(self):
        self.kill()
        for server in self.servers:
            shutil.copytree(server.folder, f"{server.folder}.backup", dirs_exist_ok=True)
        self.start()

    def restore(self):
        self.kill()
        for server in self.servers:
            shutil.rmtree(server.folder)
            shutil.copytree(f"{server.folder}.backup", server.folder)
        self.start()


class KeyValue:
    def add_instance(self, name, id, port=80):
        self.put(f"/services/{name}/{id}", f"127.0.0.1:{port}".encode())

    def remove_instance(self, name, id):
        self.delete(f"/services/{name}/{id}")

    remove_registered = remove_instance


class Etcd(Real, KeyValue, EtcdCluster):
    def __init__(self, size=1, flags=()):
        super().__init__(size)
        self.flags = ["--bcrypt-cost=4", *flags]
        self.secured = False

    def configure(self, server):
        super().configure(server)
        server.command += self.flags

    def secure(self, **grants):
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

    def grant(self, role, right, prefix):
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        permission = {"permType": right, "key": prefix.encode(), "range_end": end.encode()}
        request = etcdrpc.AuthRoleGrantPermissionRequest(name=role, perm=permission)
        self.call("Auth", "RoleGrantPermission", request)

    def url_for(self, user, password="pw"):
        return self.url.replace("://", f"://{user}:{password}@")

    def channel(self, server=None):
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        return grpc.insecure_channel((server or self.server).address, options)

    def call(self, stub, method, message, server=None):
        with self.channel(server) as channel:
            metadata = []
            if self.secured:
                login = etcdrpc.AuthenticateRequest(name="root", password="pw")
                metadata = [("token", etcdrpc.AuthStub(channel).Authenticate(login, 10).token)]
            send = getattr(getattr(etcdrpc, f"{stub}Stub")(channel), method)
            return send(message, timeout=10, metadata=metadata)

    def transact(self, values):
        operations = []
        for key, value in values.items():
            key = key if isinstance(key, bytes) else key.encode()
            if value is None:
                operations.append({"request_delete_range": {"key": key}})
            else:
                operations.append({"request_put": {"key": key, "value": value}})
        return self.call("KV", "Txn", etcdrpc.TxnRequest(success=operations)).header.revision

    def fill(self, values):
        items = list(values.items())
        for start in range(0, len(items), 100):
            self.transact(dict(items[start : start + 100]))

    def get(self, key):
        rows = self.call("KV", "Range", etcdrpc.RangeRequest(key=key.encode())).kvs
        return rows[0] if rows else None

    def revision(self):
        return self.call("KV", "Range", etcdrpc.RangeRequest(key=b"x")).header.revision

    def version(self, name):
        start = f"/services/{name}/".encode()
        rows = self.call("KV", "Range", etcdrpc.RangeRequest(key=start, range_end=start + b"\xff"))
        return [row.mod_revision for row in rows.kvs]

    def compact(self):
        message = etcdrpc.CompactionRequest(revision=self.revision(), physical=True)
        self.call("KV", "Compact", message)

    def expire_session(self, session):
        self.call("Lease", "LeaseRevoke", etcdrpc.LeaseRevokeRequest(ID=int(session, 16)))

    def member_status(self, server):
        return self.call("Maintenance", "Status", etcdrpc.StatusRequest(), server)

    def leader(self):
        def find():
            for server in self.servers:
                status = server.running and self.member_status(server)
                if status and status.leader == status.header.member_id:
                    return server
            return None

        return eventually(find)


class Consul(Real, ConsulCluster):
    def __init__(self, size=1, **settings):
        super().__init__(size)
        self.settings = settings
        self.headers = {}

    @classmethod
    def secured(cls, **settings):
        """With ACLs that deny by default. The operator's calls have every right."""
        root = str(uuid.uuid4())
        tokens = {"master": root, "agent": root}
        acl = {"enabled": True, "default_policy": "deny", "tokens": tokens}
        cluster = cls(acl=acl, primary_datacenter="dc1", **settings)
        cluster.headers = {"X-Consul-Token": root}
        return cluster

    def token(self, rules):
        policy = {"Name": uuid.uuid4().hex, "Rules": rules}
        self.last_policy = json.loads(self.http("PUT", "/v1/acl/policy", policy))
        body = {"Policies": [{"ID": self.last_policy["ID"]}]}
        self.last_token = json.loads(self.http("PUT", "/v1/acl/token", body))
        return self.last_token["SecretID"]

    def is_ready(self, server):
        path = f"/v1/health/node/{server.name}?consistent"
        return b'"passing"' in request(server.port, path, headers=self.headers)[1]

    def config(self, server):
        return super().config(server) | self.settings

    def http(self, method, path, body=None, server=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        port = (server or self.server).port
        status, reply = request(port, path, method, data, self.headers, timeout=20)
        assert status == 200, (status, reply)
        return reply

    def query(self, path, server=None):
        return json.loads(self.http("GET", path, server=server))

    def transact(self, values):
        operations = [
            {"KV": {"Verb": "delete", "Key": key}}
            if value is None
            else {"KV": {"Verb": "set", "Key": key, "Value": base64.b64encode(value).decode()}}
            for key, value in values.items()
        ]
        self.http("PUT", "/v1/txn", operations)

    def add_instance(self, name, id, port=80, node="outside", checks=(), **fields):
        service = {"ID": id, "Service": name, "Port": port, **fields}
        body = {"Node": node, "Address": "127.0.0.1", "Service": service, "Checks": list(checks)}
        self.http("PUT", "/v1/catalog/register", body)

    def remove_instance(self, name, id):
        self.http("PUT", "/v1/catalog/deregister", {"Node": "outside", "ServiceID": id})

    def remove_registered(self, name, id):
        self.http("PUT", f"/v1/agent/service/deregister/{name}:{id}")

    def version(self, name):
        """It grows with each write that would wake anyone's watch of the service."""
        entries = self.query(f"/v1/health/service/{name}")
        return [part["ModifyIndex"] for e in entries for part in (e["Service"], *e["Checks"])]

    def expire_session(self, session):
        self.http("PUT", f"/v1/session/destroy/{session}")

    def leader(self):
        def find():
            address = self.query("/v1/status/leader")
            running = (server for server in self.servers if server.running)
            return next((s for s in running if address.endswith(f":{s.peer_ports[0]}")), None)

        return eventually(find)


class Memory(KeyValue):
    kind = "memory"

    def __init__(self):
        self.url = f"memory://{uuid.uuid4().hex}"
        self.store = store = load_backend(self.url, {}).store
        self.stop, self.start, self.wipe = store.stop, store.start, store.wipe
        self.compact, self.transact = store.compact, store.commit
        self.expire_session = store.close_session

    put, delete = Real.put, Real.delete

    def version(self, name):
        return [row.version for key, row in self.store.rows.items() if f"/{name}/" in key]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.store.wipe()


KINDS = {"etcd": Etcd, "consul": Consul, "memory": Memory}
