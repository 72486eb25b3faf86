"""Settings as an env file, a template or a Windows editor leaves them."""

import socket

import pytest
import trustme

from discovery import Client, ConfigError, Instance
from discovery.contrib._webapp import WebApp
from discovery.toolkit import as_advertised
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import invoke
from tests.support.waiting import reaches

DRESSED = ["'{}'", '"{}"', "{}\n", "{}\r\n", " {} ", "\ufeff{}", '"{}"\r', "\xa0{}"]
SAVED = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


def described(client):
    backend = client.backend
    settings = backend.settings
    return (
        backend.fingerprint(),
        settings.ttl,
        settings.cache_dir,
        settings.share,
        settings.advertise,
    )


@pytest.mark.parametrize("dress", DRESSED)
def test_quotes_and_space_around_any_value_do_not_matter(dress, monkeypatch):
    def clients(dress):
        variables = {
            "ETCDCTL_ENDPOINTS": "a:1,b:2",
            "ETCDCTL_CACERT": "/ca.pem",
            "ETCDCTL_USER": "app:pw",
            "ETCDCTL_INSECURE_SKIP_TLS_VERIFY": "true",
            "CONSUL_HTTP_ADDR": "https://a:1/path",
            "CONSUL_HTTP_TOKEN": "t0ken",
            "CONSUL_HTTP_AUTH": "app:pw",
            "CONSUL_HTTP_SSL": "true",
            "CONSUL_NAMESPACE": "team",
            "DISCOVERY_URL": "etcd://a:1?root=/prod",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, dress.format(value))
        options = {"ttl": "5s", "cache_dir": "/var/cache", "share": "true", "advertise": "eth0"}
        given = {name: dress.format(value) for name, value in options.items()}
        yield Client()
        yield Client("etcd://", root=dress.format("/a"), layout=dress.format("kratos"), **given)
        yield Client("consul://", dc=dress.format("eu"))
        yield Client(f"etcd://a?root={dress.format('/a')}&ttl=5")

    assert list(map(described, clients(dress))) == list(map(described, clients("{}")))


@pytest.mark.parametrize("scheme", ["etcd", "consul"])
def test_an_option_that_a_template_left_empty_is_not_given(scheme, monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "from the variable")
    monkeypatch.setenv("ETCDCTL_USER", "app:pw")
    plain = Client(f"{scheme}://a")
    common = ["ttl", "audit_interval", "cache_dir", "share", "advertise", "max_bytes"]
    names = [*common, *plain.backend.options, *["dc", "ns"] * (scheme == "consul")]
    for empty in ("", "''", " "):
        url = f"{scheme}://:@a?" + "&".join(f"{name}={empty}" for name in names)
        assert described(Client(url)) == described(plain)
        assert described(Client(f"{scheme}://a", **dict.fromkeys(names, empty))) == described(plain)
    assert Client(f"{scheme}://a?ttl=5", ttl="").backend.settings.ttl == 5


@pytest.mark.parametrize(
    "root",
    [
        *("/prod//services", "/prod/../a", "/prod/./a", "\\prod", "/services/*", "/a#b", "/{name}"),
        *("'/a", '/a"', "\u201c/a\u201d", "/a # prod", "/a\u200b", "/a\nb", "None", "null"),
        *(
            "/${ENV}/services",
            "/$env/services",
            "/None/services",
            "/{{ env }}",
            "<no value>",
            "/$(env)",
        ),
    ],
)
def test_a_root_that_cannot_be_what_was_meant_is_an_error_that_shows_it(root):
    with pytest.raises(ConfigError) as caught:
        Client("etcd://a", root=root)
    assert str(caught.value).startswith((f"root={root!r}", f"root={root} "))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("'etcd://a", "remove the quote"),
        ("${DISCOVERY_URL}", "placeholder"),
        ('""', "no registry URL"),
        ("consul://fd00::5:8501", "brackets"),
        ("etcd://a:1,::1:2379", "brackets"),
        ("etcd://a?root=/a&root=/b", "root= twice"),
        ("etcd://a?share", "no value"),
        ("consul://a?token=${TOKEN}", "token is a placeholder"),
        ("consul://a?token=None", "unset template variable"),
        ("consul://a?dc={{dc}}", "placeholder"),
    ],
)
def test_so_is_a_url(url, cause):
    with pytest.raises(ConfigError, match=cause):
        Client(url)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ETCDCTL_KEY", "-----BEGIN PRIVATE KEY-----\ns3cret"),
        ("ETCDCTL_KEY", "-----BEGIN PRIVATE KEY----- s3cret"),
        ("ETCDCTL_ENDPOINTS", "https://root:s3cret@h:1 # prod"),
        ("ETCDCTL_ENDPOINTS", "None"),
        ("DISCOVERY_URL", "etcd://${USER}:s3cret@h"),
    ],
)
def test_so_is_a_variable_whose_error_shows_no_secret(variable, value, monkeypatch):
    monkeypatch.setenv("DISCOVERY_URL", "etcd://")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=f"{variable}|placeholder") as caught:
        Client()
    assert "s3cret" not in str(caught.value)


def test_a_secret_may_hold_anything_and_is_never_shown():
    assert (
        Client("consul://a", token="$ECRET #1'").backend._credentials.token.read() == "$ECRET #1'"
    )
    with pytest.raises(ConfigError) as caught:
        Client("consul://a?token=abc&s3cret")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "endpoints"),
    [
        (
            {"ETCDCTL_ENDPOINTS": ":2379,http://:2380"},
            ["http 127.0.0.1:2379", "http 127.0.0.1:2380"],
        ),
        ({"ETCDCTL_ENDPOINTS": "a:1", "ETCDCTL_INSECURE_TRANSPORT": "false"}, ["https a:1"]),
        ({"ETCDCTL_ENDPOINTS": "a:1", "ETCDCTL_DISCOVERY_SRV": "example.com"}, ["http a:1"]),
        ({"ETCDCTL_ENDPOINTS": "[::1]:1,\n  b:2\n"}, ["http [::1]:1", "http b:2"]),
        ({"CONSUL_HTTP_ADDR": ":8500"}, ["http 127.0.0.1:8500"]),
    ],
)
def test_addresses_are_read_as_the_registries_own_commands_do(variables, endpoints, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    client = Client("etcd://" if "ETCDCTL_ENDPOINTS" in variables else "consul://")
    assert [f"{each.transport} {each}" for each in client.backend.endpoints] == endpoints


def test_srv_discovery_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ETCDCTL_DISCOVERY_SRV", "example.com")
    with pytest.raises(ConfigError, match="ETCDCTL_DISCOVERY_SRV"):
        Client("etcd://")
    assert Client("etcd://a").backend.endpoints


def test_etcd_is_reached_over_a_unix_socket(keep, connect, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # etcd makes the socket here, under a name like an address
    etcd, configure = Etcd(), Etcd.configure

    def listen_there_too(server):
        configure(etcd, server)
        server.command.append(f"--listen-client-urls=http://{server.address},unix://etcd.sock:0")

    etcd.configure = listen_there_too
    keep(etcd).put("k/a", b"1")
    monkeypatch.setenv("ETCDCTL_ENDPOINTS", "unix://etcd.sock:0")
    reaches(connect("etcd://").watch_prefix("k/"), {"k/a": b"1"})


def test_a_token_file_is_read_however_it_was_saved(keep, connect, tmp_path, monkeypatch):
    consul = keep(Consul.secured())
    token = consul.token('key_prefix "" { policy = "write" }')
    monkeypatch.setenv("HOME", str(tmp_path))
    for encoding, dress in zip(SAVED * 2, DRESSED, strict=False):
        (tmp_path / "token").write_bytes(dress.format(token).encode(encoding))
        connect(consul, token_file="~/token").put("key", encoding)


def test_so_are_certificates(keep, connect, tmp_path):
    authority, server = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    authority.cert_pem.write_to_path(ca := tmp_path / "authority.pem")
    flags = [f"--cert-file={server}", f"--key-file={server}", f"--trusted-ca-file={ca}"]
    etcd, ours = (
        keep(Etcd(flags=[*flags, "--client-cert-auth"], tls=True)),
        authority.issue_cert("a"),
    )
    files = {
        "ca_file": authority.cert_pem,
        "cert_file": ours.cert_chain_pems[0],
        "key_file": ours.private_key_pem,
    }
    for encoding in SAVED:
        for line_end in ("\n", "\r\n", "\n    "):
            for name, pem in files.items():
                text = f"# Z\xfcrich\n{pem.bytes().decode()}".replace("\n", line_end)
                (tmp_path / name).write_bytes(text.rstrip().encode(encoding))
            connect(etcd.tls_url, **{name: tmp_path / name for name in files}).put("key", encoding)


def test_a_one_word_name_is_advertised_if_it_resolves(monkeypatch):
    def look_up(name, port):
        if name != "web-1":
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("172.18.0.2", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    web = Instance("web", "0.0.0.0", 80)
    assert as_advertised(Client("memory://", advertise="web-1").backend, web).host == "web-1"
    with pytest.raises(ConfigError, match="no name that resolves"):
        as_advertised(Client("memory://", advertise="eht0").backend, web)


def test_a_services_name_in_quotes_is_never_watched_as_it_is():
    with pytest.raises(ConfigError, match="in quotes"):
        Client("memory://").watch_service('"api"')
    app = WebApp("memory://", {}, '"api, db"\r', "")
    assert [target.name for target in app.client.watchers] == ["api", "db"]


def test_an_empty_duration_on_the_command_line_is_not_given():
    assert invoke("list", "api", "--url=memory://", "--timeout=").returncode == 0
