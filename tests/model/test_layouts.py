"""Other frameworks' records. The values follow each project's source, and none was run."""

import json
import re

import pytest

from discovery import Client, ConfigError, Instance
from discovery._formats.records import Malformed, decode_instance
from discovery.backend import Service
from testbed.etcd import Etcd
from tests.support.commands import invoke
from tests.support.waiting import reaches

KRATOS = {"id": "a", "name": "api", "version": "v1", "metadata": None}
NODE = {"id": "a", "address": "[fd00::5]:80", "metadata": {"protocol": "grpc"}}
DUBBO = {
    "ID": "x",
    "Host": "h",
    "Port": 80,
    "Weight": 0,
    "Enable": True,
    "Healthy": True,
    "Address": "",
}
OSPREY = {"name": "api", "address": "host-1", "port": 80, "ip": "10.0.0.5", "id_override": None}
PREFIXES = {
    "go-zero": "api/",
    "kratos": "/microservices/api/",
    "go-micro": "/micro/registry/api/",
    "kitex": "kitex/registry-etcd/api/",
    "dubbo-go": "/services/api/",
    "osprey": "/discovery/api/instances/",
}


def api(host="h", port=80, **fields):
    return Instance("api", host, port, id="7", **fields)


def encoded(value):
    return (value if isinstance(value, str) else json.dumps(value)).encode()


READ = [
    ("go-zero", "h:80", api(ports={"grpc": 80})),
    (
        "kratos",
        {**KRATOS, "endpoints": ["grpc://h:90", "http://h:80?isSecure=false", "tcp://other:1"]},
        api(weight=100, meta={"version": "v1"}, ports={"http": 80, "grpc": 90}),
    ),
    (
        "kratos",
        {
            **KRATOS,
            "version": "",
            "metadata": {"weight": "0"},
            "endpoints": ["grpc://[::1]:80?isSecure=true"],
        },
        api("::1", draining=True, meta={"weight": "0", "secure": "true"}, ports={"grpcs": 80}),
    ),
    (
        "go-micro",
        {"version": "latest", "metadata": None, "endpoints": [{"name": "Hi"}], "nodes": [NODE]},
        api("fd00::5", meta={"protocol": "grpc", "version": "latest"}, ports={"grpc": 80}),
    ),
    ("kitex", {"network": "tcp", "address": "h:80", "weight": 0, "tags": None}, api(weight=10)),
    (
        "kitex",
        {"address": "fd00::5:80", "weight": 10**6, "tags": {"idc": "a"}},
        api("fd00::5", weight=65535, meta={"idc": "a"}),
    ),
    ("dubbo-go", DUBBO, api(weight=100)),
    ("dubbo-go", {**DUBBO, "Weight": 5, "Enable": False}, api(weight=5, draining=True)),
    (
        "dubbo-go",
        {
            **DUBBO,
            "Healthy": False,
            "Tag": "gray",
            "Metadata": (ENDPOINTS := {"dubbo.endpoints": '[{"port":81,"protocol":"tri"}]'}),
        },
        api(weight=100, draining=True, tags=["gray"], meta=ENDPOINTS, ports={"tri": 81}),
    ),
    ("osprey", OSPREY, api("10.0.0.5", ports={"grpc": 81})),
    (
        "osprey",
        {**OSPREY, "ip": "", "ports": {"grpc": 9}, "draining": True},
        api("host-1", draining=True, ports={"grpc": 9}),
    ),
]
SKIPPED = [
    ("kratos", {**KRATOS, "endpoints": []}, "no endpoint"),
    ("kratos", {**KRATOS, "name": "api/v2", "endpoints": ["http://h:80"]}, "'api/v2'"),
    ("kratos", {**KRATOS, "endpoints": ["http://h:port"]}, "[Pp]ort"),
    ("go-micro", {"nodes": [NODE, NODE]}, "2 nodes"),
    ("kitex", {"network": "unix", "address": "/run/a:1"}, "'unix'"),
    ("dubbo-go", {**DUBBO, "Enable": "maybe"}, "Enable must be true or false"),
    ("osprey", "h:80", "'address'"),
]


def decode(layout, value):
    found = Client("etcd://a", layout=layout).backend.service_layout()
    return found.decoder(Service("api"))(PREFIXES[layout] + "7", encoded(value), 0).value


@pytest.mark.parametrize(("layout", "value", "expected"), READ)
def test_a_frameworks_record_is_read(layout, value, expected):
    assert decode(layout, value) == expected


@pytest.mark.parametrize(("layout", "value", "reason"), SKIPPED)
def test_one_that_cannot_be_read_rightly_is_skipped(layout, value, reason):
    assert re.search(reason, decode(layout, value).reason)


NEED_THEIR_LAYOUT = {"kratos", "go-micro"}


@pytest.mark.parametrize(("layout", "value", "expected"), READ)
def test_the_default_layout_reads_them_rightly_or_skips_them(layout, value, expected):
    found = decode_instance("api", "7", encoded(value))
    if layout in NEED_THEIR_LAYOUT:
        assert isinstance(found, Malformed)
    else:
        assert found == (api() if layout == "go-zero" else expected)


@pytest.mark.parametrize(
    ("extra", "draining"),
    [
        ({"enabled": False}, True),
        ({"Healthy": "false"}, True),
        ({"disabled": True}, True),
        ({"enabled": "No"}, True),
        ({"active": 0.0}, True),
        ({"state": " Down\n"}, True),
        ({"weight": "0.0"}, True),
        ({"draining": "true"}, True),
        ({"draining": "false", "weight": "1.0", "port": "80.0"}, False),
        ({"status": "OUT_OF_SERVICE"}, True),
        ({"status": "UP", "enabled": True, "started": 1, "ports": [1, 2]}, False),
    ],
)
def test_the_default_layout_honours_the_usual_switches(extra, draining):
    value = encoded({"host": "h", "port": 80, **extra})
    assert decode_instance("api", "7", value) == api(draining=draining)


def test_a_frameworks_numbers_and_flags_may_be_text():
    value = {**DUBBO, "Port": "80", "Weight": "5", "Enable": "false"}
    assert decode("dubbo-go", value) == api(weight=5, draining=True)


def test_each_layout_is_watched_listed_and_found_by_doctor(keep, connect):
    etcd = keep(Etcd())
    etcd.put("config/key", b"no service")
    for layout, prefix in PREFIXES.items():
        _, value, expected = next(each for each in READ if each[0] == layout)
        client = connect(f"{etcd.url}?layout={layout}")
        reaches(watcher := client.watch_service("api"), {})
        etcd.transact(
            {prefix + "7": encoded(value), prefix.replace("api/", "api2/", 1) + "7": b"?"}
        )
        reaches(watcher, {"7": expected})
        assert client.services() == ["api", "api2"]
        found = invoke("doctor", "--service=api", f"--url={etcd.url}?root=/elsewhere").stdout
        assert f"With layout={layout if layout != 'dubbo-go' else 'default'}, it has 1" in found
        with pytest.raises(ConfigError, match="only for reading"):
            client.register(api())
        with pytest.raises(ConfigError, match="only for reading"):
            client.registrar("owner")
        etcd.transact({prefix + "7": None, prefix.replace("api/", "api2/", 1) + "7": None})


@pytest.mark.parametrize(
    "template", ["/apps/{name}/nodes/{id}", "/apps/{name}/nodes/", "/apps/{name}/nodes"]
)
def test_a_key_template_with_decode_covers_any_other(etcd, host, connect, name, template):
    def custom(service, id, value):
        return Instance(service, *value.decode().split(), id=id)

    etcd.transact({f"/apps/{name}/nodes/a": b"h 80", f"/apps/{name}/nodes2/b": b"h 81"})
    for share in (False, host.folder):
        client = connect(etcd, layout=template, decode=custom, share=share)
        reaches(client.watch_service(name), {"a": Instance(name, "h", 80, id="a")})
    assert name in client.services()


def test_layouts_as_people_type_them():
    def prefix(name="a/b", **options):
        return Client("etcd://a", **options).backend.service_layout().prefix(Service(name))

    assert (
        prefix(layout=" Go_Zero") == "a/b/" and prefix(layout="go-micro") == "/micro/registry/a-b/"
    )
    assert (
        prefix(layout="kratos", root="/prod") == "/prod/a/b/"
        and prefix(layout="") == "/services/a%2Fb/"
    )
    for bad in ("kratoss", "/apps/{service}/", "/{name}/{name}/"):
        with pytest.raises(ConfigError, match="be one of default, go-zero"):
            prefix(layout=bad)
    identities = {Client("etcd://a", layout=each).backend.identity() for each in PREFIXES}
    assert len(identities) == len(PREFIXES)


def test_consuls_tagged_addresses_are_read_and_a_sidecar_is_not_the_service(consul, connect, name):
    tagged = {
        "http": {"Address": "http://10.0.0.5:8000", "Port": 8000},
        "grpc": {"Address": "grpc://10.0.0.5:9000?isSecure=false", "Port": 9000},
        "lan_ipv4": {"Address": "10.0.0.5", "Port": 9000},
        "wan": {"Address": "198.51.100.7", "Port": 443},
    }
    consul.add_instance(name, "a", 9000, Address="10.0.0.5", TaggedAddresses=tagged)
    for service in (name, f"{name}-sidecar-proxy"):
        consul.add_instance(
            service, service, Kind="connect-proxy", Proxy={"DestinationServiceName": name}
        )
    client = connect(consul)
    (found,) = (watcher := client.watch_service(name)).snapshot().values()
    assert (found.ports, found.meta) == (
        {"http": 8000, "grpc": 9000},
        {"address.wan": "198.51.100.7:443"},
    )
    assert watcher.status.skipped == 1 and client.watch_service(f"{name}-sidecar-proxy").snapshot()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"Host": "h", "Port": 80, "Healthy": True, "Draining": True}, api(draining=True)),
        ({"Host": "h", "Port": "80", "Healthy": True, "Tags": ["a"]}, api(tags=["a"])),
        ({"address": "name", "ip": "h", "port": "80", "healthy": False}, api(draining=True)),
        ({"address": "h:80", "weight": 0, "tags": []}, api(draining=True)),
        ({"host": "h", "port": 80, "state": "Maintenance"}, api(draining=True)),
    ],
)
def test_a_plain_record_is_not_taken_for_a_frameworks(value, expected):
    assert decode_instance("api", "7", encoded(value)) == expected


def test_a_templates_name_ends_at_the_first_separator():
    layout = Client("etcd://a", layout="/apps/{name}:{id}").backend.service_layout()
    assert list(layout.services(["/apps/api:10.0.0.1:80"])) == ["api"]
