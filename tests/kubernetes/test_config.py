"""Finding the cluster and the credentials."""

import base64
import json
import os
import shutil

import pytest
import trustme
import yaml

from discovery import AccessDenied, Client, ConfigError, NotReady
from discovery_backends.kubernetes import config
from testbed.kubernetes import SLICES
from tests.support.waiting import errors_of, eventually, reaches

from .test_rights import grant

SECRET = "s3cret"


def kubeconfig(cluster=(), user=(), context=(), name="c"):
    return {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": "https://127.0.0.1:1", **dict(cluster)}}],
        "users": [{"name": name, "user": dict(user)}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **dict(context)}}],
    }


def encoded(blob):
    return base64.b64encode(blob.bytes()).decode()


def admin_certificate(kubernetes):
    return kubernetes.client_ca.issue_cert("a", common_name="a", organization_name="system:masters")


def replace(path, text):
    (new := path.with_suffix(".new")).write_text(text)
    new.replace(path)


def test_a_pod_uses_its_service_account_whose_token_rotates(
    kubernetes, connect, namespace, monkeypatch, tmp_path
):
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"

    def token_of_a_new_account():
        kubernetes.call("DELETE", accounts)
        kubernetes.call("POST", accounts, {"metadata": {"name": "app"}})
        return json.loads(kubernetes.call("POST", f"{accounts}/app/token", {}))["status"]["token"]

    grant(kubernetes, namespace, SLICES, "list", "watch")
    (tmp_path / "token").write_text(token_of_a_new_account())
    (tmp_path / "namespace").write_text(namespace)
    shutil.copy(kubernetes.ca_file, tmp_path / "ca.crt")
    monkeypatch.setattr(config, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubernetes.server.port))
    client = connect("kubernetes://")
    assert client.services() == []
    replace(tmp_path / "token", "revoked")
    with pytest.raises(AccessDenied, match="401"):
        client.services()
    replace(tmp_path / "token", token_of_a_new_account() + "\n")
    assert client.services() == []
    replace(tmp_path / "token", "")  # the last one is kept
    assert client.services() == []
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    assert str(Client("kubernetes://").backend.endpoints[0]).startswith("[fd00::1]:")
    assert connect(kubernetes).backend.endpoints[0].host == "127.0.0.1"  # kubeconfig= wins


@pytest.mark.parametrize("login", ["token", "tokenFile", "files", "data"])
def test_each_kind_of_login_with_paths_relative_to_the_file(
    kubernetes, connect, name, monkeypatch, tmp_path, login
):
    certificate, token = admin_certificate(kubernetes), kubernetes.tokens["admin"]
    chain, key = certificate.cert_chain_pems[0], certificate.private_key_pem
    chain.write_to_path(tmp_path / "crt")
    key.write_to_path(tmp_path / "key")
    (tmp_path / "token").write_text(token + "\r\n")
    shutil.copy(kubernetes.ca_file, tmp_path / "ca")
    user = {
        "token": {"token": token},
        "tokenFile": {"tokenFile": "token"},
        "files": {"client-certificate": "crt", "client-key": "./key"},
        "data": {"client-certificate-data": encoded(chain), "client-key-data": encoded(key)},
    }[login]
    cluster = {"server": f"https://{kubernetes.server.address}/", "certificate-authority": "ca"}
    if login == "data":
        cluster["certificate-authority-data"] = encoded(
            trustme.Blob(kubernetes.ca_file.read_bytes())
        )
    (tmp_path / "config").write_text(yaml.safe_dump(kubeconfig(cluster, user)))
    monkeypatch.setattr("tempfile.tempdir", "/nowhere")  # as with a read-only root
    monkeypatch.chdir(tmp_path.parent)
    client = connect(f"kubernetes://?kubeconfig={tmp_path.name}/config")
    monkeypatch.chdir("/")
    kubernetes.add_instance(name, "a")
    assert client.watch_service(name).select().id == "a"


def test_a_refused_certificate_is_read_again(kubernetes, connect, name, tmp_path):
    path = tmp_path / "both.pem"
    trustme.CA().issue_cert("a").private_key_and_cert_chain_pem.write_to_path(path)
    url = kubernetes.url_for({"client-certificate": str(path), "client-key": str(path)})
    errors = errors_of(watcher := connect(url).watch_service(name))
    eventually(lambda: watcher.status and errors)
    replace(path, admin_certificate(kubernetes).private_key_and_cert_chain_pem.bytes().decode())
    eventually(lambda: watcher.status.revision)
    assert isinstance(errors[0], AccessDenied)


@pytest.mark.parametrize("fault", ["authority", "name", "no authority"])
def test_tls_is_verified(kubernetes, connect, name, fault):
    cluster = {
        "authority": {"certificate-authority-data": encoded(trustme.CA().cert_pem)},
        "name": {"tls-server-name": "elsewhere"},
        "no authority": {"certificate-authority": None},
    }[fault]
    with pytest.raises(NotReady, match="CERTIFICATE_VERIFY_FAILED"):
        connect(kubernetes.url_for(**cluster)).watch_service(name).wait_ready(0.5)
    url = kubernetes.url_for(**cluster, **{"insecure-skip-tls-verify": True})
    reaches(connect(url).watch_service(name), {})


def test_no_secret_goes_in_clear_and_a_path_in_the_server_is_kept(kubernetes, meddler, connect):
    meddler.rewrite = lambda url: url.removeprefix("/k8s/c-1")
    connect(kubernetes.url_for(server=f"http://{meddler.address}/k8s/c-1/")).services()
    assert meddler.requests[0].startswith("GET /k8s/c-1/apis/")
    assert "Authorization" not in meddler.headers[0]


def test_several_files_are_merged_and_the_first_wins(monkeypatch, tmp_path):
    first = kubeconfig(context={"namespace": "one", "cluster": "d"}) | {"current-context": ""}
    second = kubeconfig(context={"namespace": "two"})
    second["clusters"] += kubeconfig({"server": "https://[::1]"}, name="d")["clusters"]
    second["contexts"] += kubeconfig(name="d", context={"user": None})["contexts"]
    (tmp_path / "a").write_text(yaml.safe_dump(first))
    (tmp_path / "b").write_text(yaml.safe_dump(second))
    (tmp_path / "empty").touch()
    names = ["missing", "empty", "a", "b"]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *(str(tmp_path / n) for n in names)]))
    identities = [
        Client(f"kubernetes://?{query}").backend.identity()
        for query in ("", "context=d", "namespace=three")
    ]
    assert identities == [
        f"kubernetes [::1]:443 namespace={name}" for name in ("one", "default", "three")
    ]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "json"])
def test_the_default_file_is_read_however_it_was_saved(monkeypatch, tmp_path, saved_as):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / ".kube" / "config").parent.mkdir()
    if saved_as == "json":
        path.write_text(json.dumps(kubeconfig(), indent="\t"))
    else:
        path.write_bytes(yaml.safe_dump(kubeconfig()).replace("\n", "\r\n").encode(saved_as))
    assert Client("kubernetes://").backend.endpoints[0].port == 1


BAD_FILES = {
    "does not exist": None,
    "not valid YAML in line 2": f"users:\n\ttoken: {SECRET}: [",
    "not valid YAML": b"a: \x01\xff" + SECRET.encode(),
    "is invalid: Expected `object`": SECRET,
    "no current-context": kubeconfig() | {"current-context": None},
    "no context 'x'. It has 'c'": kubeconfig() | {"current-context": "x"},
    "no cluster 'x'": kubeconfig(context={"cluster": "x"}),
    "no user 'x'": kubeconfig(context={"user": "x"}),
    "the user 'c' is invalid": kubeconfig(user={"token": [SECRET]}),
    "server is not a URL": kubeconfig({"server": f"https://me:{SECRET}@host"}),
    "is not a URL such as": kubeconfig({"server": "ftp://host"}),
    "'proxy-url', which is not supported": kubeconfig({"proxy-url": f"http://a:{SECRET}@b"}),
    "'auth-provider', which": kubeconfig(user={"auth-provider": {"name": "oidc"}}),
    "'as', which": kubeconfig(user={"as": "nobody"}),
    "only printable ASCII characters": kubeconfig(user={"token": f"{SECRET}\nX: y"}),
    "nowhere': No such file": kubeconfig(user={"tokenFile": "nowhere"}),
    "nowhere' as PEM": kubeconfig({"certificate-authority": "nowhere"}),
    "not base64": kubeconfig(user={"client-key-data": "a"}),
    "given as data": kubeconfig(
        user=dict.fromkeys(["client-certificate-data", "client-key-data"], "czNjcmV0")
    ),
    "has no certificate": kubeconfig(user={"client-key-data": "czNjcmV0"}),
    "not a plain file": "#" * (config.MAX_FILE_BYTES + 1),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault_and_never_quoted(tmp_path, problem):
    path, content = tmp_path / "config", BAD_FILES[problem]
    if content:
        text = yaml.safe_dump(content) if isinstance(content, dict) else content
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(ConfigError) as caught:
        Client("kubernetes://", kubeconfig=path)
    message = str(caught.value)
    assert problem in message and str(path) in message and SECRET not in message


@pytest.mark.parametrize(
    ("rest", "problem"),
    [("prod?", "context=NAME"), ("?namespace=a/b&", "cannot name a namespace"), ("?ns=A&", "'A'")],
)
def test_a_bad_url_is_refused(tmp_path, rest, problem):
    (tmp_path / "config").write_text(json.dumps(kubeconfig()))
    with pytest.raises(ConfigError, match=problem):
        Client(f"kubernetes://{rest}kubeconfig={tmp_path}/config")


def test_a_pod_without_a_token_is_told_so(monkeypatch, tmp_path):
    monkeypatch.setattr(config, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    with pytest.raises(ConfigError, match="this Pod has no service account token"):
        Client("kubernetes://")
