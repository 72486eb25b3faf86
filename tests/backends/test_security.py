"""TLS, logins, ACLs and the tools' own environment variables, on real secured servers."""

import datetime
import json
import logging
import re
import ssl
from pathlib import Path

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from etcd3 import etcdrpc

from discovery import AccessDenied, Client, Instance, NotReady, State, Unavailable
from discovery._cli.local.http import request
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from testbed.meddlers import ConsulMeddler
from tests.support.commands import run
from tests.support.upstreams import Upstream, reserve_port
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout

READ_WEB = 'service "web" { policy = "read" }'
READ_NODES = 'node_prefix "" { policy = "read" }'
READ_KEYS = 'key_prefix "k/" { policy = "read" }'


@pytest.fixture
def pki(tmp_path):
    """`pki(name)` writes a certificate of one authority, and gives the options that use it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def issue(name, issuer=authority):
        leaf = issuer.issue_cert(name, common_name=name)
        leaf.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        leaf.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        names = {"ca_file": "ca.pem", "cert_file": f"{name}.pem", "key_file": f"{name}.key"}
        return {option: str(tmp_path / file) for option, file in names.items()}

    return issue


@pytest.fixture(params=["etcd", "consul"])
def mutual(request, keep, pki):
    """A server with a second port, at `tls_url`, that wants a client certificate."""
    files = pki("registry.test")
    if request.param == "etcd":
        flags = [f"--cert-file={files['cert_file']}", f"--key-file={files['key_file']}"]
        flags += [f"--trusted-ca-file={files['ca_file']}", "--client-cert-auth"]
        return keep(Etcd(flags=flags, tls=True))
    cluster, port = Consul(verify_incoming_https=True, **files), reserve_port(keep)
    plain = cluster.config
    cluster.config = lambda s: plain(s) | {"ports": plain(s)["ports"] | {"https": port}}
    cluster.tls_url = f"consul+https://127.0.0.1:{port}"
    return keep(cluster)


@pytest.mark.parametrize("authority", ["plain", "intermediate"])
def test_the_authorities_that_go_takes_are_taken(keep, connect, tmp_path, authority, monkeypatch):
    """A plain one, as the servers' guides make, has no extensions. Python 3.13 would refuse it."""
    default = ssl.create_default_context

    def as_in_python_3_13(**options):
        context = default(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    issuer = plain_authority() if authority == "plain" else trustme.CA().create_child_ca()
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    leaf = issuer.issue_cert("127.0.0.1")
    leaf.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "server.pem")
    flags = [f"--cert-file={both}", f"--key-file={both}"]
    etcd = keep(Etcd(flags=flags, tls=True))
    connect(etcd.tls_url, ca_file=tmp_path / "ca.pem").put("k/a", b"1")
    assert etcd.get("k/a").value == b"1"


def plain_authority():
    """It has no key usage."""
    full = trustme.CA()
    old = x509.load_pem_x509_certificate(full.cert_pem.bytes())
    key = serialization.load_pem_private_key(full.private_key_pem.bytes(), None)
    kept = [each for each in old.extensions if not isinstance(each.value, x509.KeyUsage)]
    ends = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    builder = x509.CertificateBuilder(old.issuer, old.subject, key.public_key(), 1, *ends, kept)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(pem, full.private_key_pem.bytes())


@pytest.mark.parametrize("mutual", ["etcd"], indirect=True)
def test_more_watches_than_a_tls_connection_has_streams_never_reconnect(mutual, pki, connect):
    client = connect(mutual.tls_url, server_name="registry.test", ttl=10, **pki("app"))
    watchers = [client.watch_prefix(f"k{n}/") for n in range(300)]
    eventually(lambda: {watcher.status.state for watcher in watchers} == {State.LIVE})
    mutual.fill({f"k{n}/a": b"1" for n in range(300)})
    eventually(lambda: all(watcher.snapshot() for watcher in watchers))
    assert {(w.status.resumes, w.status.resyncs, w.status.last_error) for w in watchers} == {
        (0, 0, None)
    }


@pytest.mark.parametrize("mutual", ["etcd"], indirect=True)
def test_a_graceful_stop_is_not_blamed_on_tls(mutual, pki, connect, caplog):
    """Its streams then end without a status."""
    client = connect(mutual.tls_url, server_name="registry.test", ttl=60, **pki("app"))
    recorder = Recorder(watcher := client.watch_prefix("k/"))
    mutual.put("k/a", b"1")
    eventually(lambda: recorder.steps)
    mutual.server.process.terminate()
    eventually(lambda: isinstance(watcher.status.last_error, Unavailable) and caplog.text)
    assert "It may be stopping" in caplog.text or "It may have stopped" in caplog.text


def test_many_watches_share_one_login_and_its_token_is_in_no_log(keep, connect, caplog):
    def logins():
        metrics = request(etcd.server.port, "/metrics")[1].decode()
        return int(re.search(r'started_total{grpc_method="Authenticate".* (\d+)', metrics)[1])

    caplog.set_level(logging.DEBUG)
    etcd = keep(Etcd())
    etcd.secure(app=[("READ", "k")])
    cable, before = keep(Cable("etcd", etcd.server)), logins()
    client = connect(cable.url.replace("://", "://app:pw@"), ttl=10)
    watchers = [client.watch_prefix(f"k{n}/") for n in range(100)]
    eventually(lambda: {watcher.status.state for watcher in watchers} == {State.LIVE})
    assert logins() == before + 1
    (token,) = [each._value.decode() for each in client.backend._dialer.get()._tokens.values()]
    assert "hpack" in caplog.text and token not in caplog.text

    change = etcdrpc.AuthUserChangePasswordRequest(name="app", password="pw")
    etcd.call("Auth", "UserChangePassword", change)  # which logs in too, and ends the user's tokens
    cable.drop_connections()
    eventually(lambda: all(watcher.status.resumes for watcher in watchers))
    assert logins() == before + 3


def test_tls_is_verified_and_a_rotated_certificate_is_picked_up(mutual, pki, connect):
    mutual.put("k/a", b"1")
    good = {**pki("app"), "server_name": "registry.test"}
    reaches(connect(mutual.tls_url, **good).watch_prefix("k/"), {"k/a": b"1"})
    for option, value in [("ca_file", None), ("server_name", None), ("ca_file", "/no/such/file")]:
        with pytest.raises(NotReady, match="ca_file"):
            connect(mutual.tls_url, **{**good, option: value}).watch_prefix("k/").wait_ready(0.7)

    pki("app", issuer=trustme.CA())
    watcher = connect(mutual.tls_url, **good).watch_prefix("k/")
    with pytest.raises(NotReady):
        watcher.wait_ready(0.7)
    pki("app")
    reaches(watcher, {"k/a": b"1"}, within=TTL)


@pytest.mark.parametrize("file", ["ca_file", "cert_file", "key_file"])
def test_a_file_that_is_emptied_for_a_rotation_is_named(pki, connect, file):
    files = pki("app")
    Path(files[file]).write_text("")
    with pytest.raises(Unavailable, match=re.escape(files[file])):
        connect("etcd://127.0.0.1:1", **files).put("k", "v")


def test_without_a_ca_file_the_systems_authorities_are_trusted(mutual, pki, connect, monkeypatch):
    files = pki("app")
    monkeypatch.setenv("SSL_CERT_FILE", files.pop("ca_file"))
    assert (
        not connect(mutual.tls_url, server_name="registry.test", **files)
        .watch_prefix("k/")
        .snapshot()
    )


def test_tls_and_the_address_come_from_the_tools_variables(mutual, pki, connect, monkeypatch):
    names = {
        "etcd": "ETCDCTL_CACERT ETCDCTL_CERT ETCDCTL_KEY ETCDCTL_ENDPOINTS",
        "consul": "CONSUL_CACERT CONSUL_CLIENT_CERT CONSUL_CLIENT_KEY CONSUL_HTTP_ADDR",
    }[mutual.kind].split()
    for name, value in zip(
        names, [*pki("app").values(), mutual.tls_url.split("//")[1]], strict=True
    ):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CONSUL_HTTP_SSL", "1")
    monkeypatch.setenv("CONSUL_HTTP_SSL_VERIFY", "1")  # py-consul takes both of these for false
    connect(f"{mutual.kind}://", server_name="registry.test").watch_prefix("k/").wait_ready()
    with pytest.raises(NotReady, match="server_name"):
        connect(f"{mutual.kind}://").watch_prefix("k/").wait_ready(0.7)


@pytest.mark.parametrize("mutual", ["etcd"], indirect=True)
def test_a_certificate_is_a_login_to_etcd(mutual, pki, connect):
    mutual.secure(app=[("READ", "k/")])
    client = connect(mutual.tls_url, server_name="registry.test", **pki("app"))
    client.watch_prefix("k/").wait_ready()
    with pytest.raises(AccessDenied, match="read permission on the prefix 'other/'"):
        client.watch_prefix("other/").wait_ready()


@pytest.mark.parametrize("tokens", ["simple", "jwt"])
def test_an_etcd_user_who_may_read_one_prefix_stays_live_as_tokens_die(
    keep, connect, monkeypatch, tmp_path, tokens
):
    (tmp_path / "key").write_text("a signing key")
    expiring = f"jwt,sign-method=HS256,ttl=2s,priv-key={tmp_path}/key"
    etcd = keep(Etcd(flags=[f"--auth-token={expiring if tokens == 'jwt' else tokens}"]))
    etcd.secure(app=[("READ", "k/")])
    monkeypatch.setenv("ETCDCTL_USER", "app:pw")
    client = connect(etcd, audit_interval=1)
    watcher = client.watch_prefix("k/")
    recorder = Recorder(watcher)
    request = etcdrpc.AuthUserChangePasswordRequest(name="app", password="pw")
    etcd.call("Auth", "UserChangePassword", request)  # which invalidates its tokens
    throughout(TTL * 1.2, lambda: watcher.status.last_error is None)
    assert recorder.states == [State.LIVE] and client.session.status.state is State.LIVE
    etcd.put("k/a", b"1")
    reaches(watcher, {"k/a": b"1"})
    with pytest.raises(AccessDenied, match="write permission"):
        client.put("k/a", b"2")
    with pytest.raises(AccessDenied, match="user and password"):  # the URL beats the variable
        connect(etcd.url_for("app", "wrong")).watch_prefix("k/").wait_ready()


@pytest.fixture
def guarded(keep):
    consul = keep(Consul.secured())
    consul.add_instance("web", "a")
    consul.put("k/a", b"1")
    return consul


def test_denied_never_looks_like_empty(guarded, connect):
    for rules, missing in [(READ_NODES, "service:read on 'web'"), (READ_WEB, "node:read")]:
        client = connect(guarded, token=guarded.token(rules))
        with pytest.raises(AccessDenied, match=missing):
            client.watch_service("web").snapshot()
        with pytest.raises(AccessDenied, match="key:read on the prefix 'k/'"):
            client.watch_prefix("k/").snapshot()
    with pytest.raises(AccessDenied):
        connect(guarded).watch_service("web").snapshot()
    writer = connect(guarded, token=guarded.token('service "db" { policy = "write" }'))
    with pytest.raises(AccessDenied, match="node:read"):
        writer.register(Instance("db", "a", 80)).wait_ready()


def test_a_read_only_token_stays_live_and_sees_what_is_really_empty(guarded, connect):
    client = connect(guarded, token=guarded.token(f"{READ_WEB}\n{READ_NODES}\n{READ_KEYS}"))
    service, prefix = client.watch_service("web"), client.watch_prefix("k/")
    reaches(service, {"a"})
    reaches(prefix, {"k/a": b"1"})
    guarded.remove_instance("web", "a")
    guarded.delete("k/a")
    reaches(service, {})
    reaches(prefix, {})
    throughout(TTL * 1.2, lambda: service.status.state is prefix.status.state is State.LIVE)
    assert (client.session.status.state, client.session.status.id) == (State.LIVE, None)


@pytest.mark.parametrize("revoked", ["token", "policy"])
def test_a_revocation_leaves_the_last_snapshot_until_the_file_is_rotated(
    guarded, connect, tmp_path, revoked, caplog
):
    caplog.set_level(logging.DEBUG)
    file, rules = tmp_path / "token", f"{READ_WEB}\n{READ_NODES}"
    file.write_text(f"{(secret := guarded.token(rules))}\n")
    client = connect(guarded, token_file=file, cache_dir=tmp_path / "cache")
    watcher = client.watch_service("web")
    recorder = Recorder(watcher)
    id = guarded.last_token["AccessorID"] if revoked == "token" else guarded.last_policy["ID"]
    guarded.http("DELETE", f"/v1/acl/{revoked}/{id}")
    guarded.add_instance("web", "b")
    becomes(watcher, State.STALE, within=TTL + 0.5)
    assert isinstance(watcher.status.last_error, AccessDenied) and recorder.steps == []
    cached = "".join(path.read_text() for path in (tmp_path / "cache").glob("*.snapshot"))
    assert cached and secret not in f"{cached}{caplog.text}{watcher.status}{client}"
    file.write_text(guarded.token(rules))
    reaches(watcher, {"a", "b"})


def test_a_token_argument_beats_the_variable(guarded, connect, monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", guarded.token(READ_KEYS))
    reaches(connect(guarded).watch_prefix("k/"), {"k/a": b"1"})
    with pytest.raises(AccessDenied):
        connect(guarded, token=guarded.token(READ_NODES)).watch_prefix("k/").snapshot()


def test_consul_over_a_unix_socket(keep, connect, tmp_path):
    keep(Consul(addresses={"http": f"127.0.0.1 unix://{tmp_path}/c.sock"}))
    client = connect(f"consul+unix://{tmp_path}/c.sock")
    client.put("k/a", b"1")
    reaches(client.watch_prefix("k/"), {"k/a": b"1"})


def test_datacenter_namespace_and_partition_are_passed_on(consul, keep, connect, name):
    connect(consul, datacenter="dc1").watch_service(name).wait_ready()
    with pytest.raises(NotReady, match="No path to datacenter"):
        connect(consul, datacenter="dc9").watch_service(name).wait_ready(0.7)
    proxy = keep(ConsulMeddler(consul.server))
    _ = connect(proxy, namespace="a b", partition="p").watch_service(name).status
    eventually(lambda: len(proxy.requests) > 1)
    assert all("ns=a+b&partition=p" in line for line in proxy.requests)


def test_proxy_variables_divert_nothing(real, keep, connect, name, monkeypatch):
    proxy = keep(Upstream())
    for variable in ("http_proxy", "https_proxy", "HTTP_PROXY", "grpc_proxy", "ALL_PROXY"):
        monkeypatch.setenv(variable, f"http://{proxy.address}")
    connect(real).register(Instance(name, "a", 80)).wait_ready()
    assert proxy.accepted == 0


@pytest.mark.parametrize(
    "url",
    [
        "etcd://app:s3cret@a",
        "etcd://app:s3cret@a:99999",
        "etcd://app:s3cret",
        "etcd://app:s3cret?x@a",
        "etcd://app:s3cret/x@a/path",
        "etcd://app:s3cret@a,etcd://app:s3cret@b",
        "consul://app:s3cret@a",
        "consul://a?token=s3cret",
        "consul://a?tokn=s3cret",
        "consul://a?token=s3cret%0Ax",
        "app:s3cret@a",
    ],
)
def test_no_secret_is_in_a_repr_or_an_error(url):
    try:
        client = Client(url)
        shown = f"{client!r} {client.backend.settings!r} {client.backend.identity()}"
    except ValueError as error:
        shown = f"{error!r} {error.__cause__!r}"
    assert "s3cret" not in shown


def test_doctor_checks_each_endpoint(real, keep):
    down = f"127.0.0.1:{reserve_port(keep)}"
    assert run("doctor", "--url", real.url).returncode == 0
    result = run("doctor", "--json", "--service=web", "--url", f"{real.url},{down}")
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(f["endpoint"], f["check"]) for f in found if f["result"] == "failed"] == [
        (down, "connection")
    ]
    assert [f["check"] for f in found[:4]] == ["connection", "session", "version", "service 'web'"]
    assert result.returncode == 1


def test_doctor_names_the_missing_right(guarded):
    result = run(
        "doctor", "--service=web", "--url", f"{guarded.url}?token={guarded.token(READ_WEB)}"
    )
    assert result.returncode == 1
    assert "needs node:read" in result.stdout and "needs session:write" in result.stdout
