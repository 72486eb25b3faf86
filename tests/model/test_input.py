"""URLs and records as people really write them, limits, and replies that are not a registry's."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from discovery import Client, ConfigError, Instance, NotReady, Refused, State
from discovery._formats.records import (
    Malformed,
    _instance,
    decode_instance,
    decode_record,
    decode_with,
)
from testbed.cable import Listener
from testbed.meddlers import http_reply, read_request
from tests.support.waiting import TTL, becomes, eventually, reaches, throughout


@pytest.mark.parametrize(
    ("url", "endpoints"),
    [
        ("etcd://a:1, b:2 ,", "http a:1 http b:2"),
        (" ETCD://Host/\n", "http host:2379"),
        ("etcd://a:1/,etcd://b", "http a:1 http b:2379"),
        ("etcd://https://a:1,http://b:2", "https a:1 http b:2"),
        ("Consul+HTTPS://[::1]:1,[::2],::3", "https [::1]:1 https [::2]:8500 https [::3]:8500"),
        ("consul://", "http 127.0.0.1:8500"),
        ("consul://unix:///run/c.sock", "unix /run/c.sock"),
        ("etcd://a?ca_file=/ca.pem", "https a:2379"),
    ],
)
def test_urls_that_work(url, endpoints):
    assert " ".join(f"{e.transport} {e}" for e in Client(url).backend.endpoints) == endpoints


@pytest.mark.parametrize("written", ["p%40ss%2F%3F%2C", "p@ss/%3F%2C"])
def test_a_password_may_be_percent_encoded(written):
    assert Client(f"etcd://app:{written}@a").backend.settings.url.password == "p@ss/?,"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("a:2379", "no scheme"),
        ("https://a:2379", r"etcd\+https://"),
        ("etcd://a:1 b:2", "commas"),
        ("etcd://a:http", "port"),
        ("etcd://a/v3", "path"),
        ("etcd+tls://a", r"etcd\+https://"),
        ("etcd+https://a,http://b", "contradicts"),
        ("etcd://a,consul://b", "consul://"),
        ("etcd://app:p@ss,word@a", "%40"),
        ("etcd://app@a", "no password"),
        ("etcd://a?token=x", "no option 'token'"),
        ("etcd://a?audit-interval=5", "Did you mean 'audit_interval'"),
        ("etcd://a?ttl=10 parsecs", "number of seconds"),
        ("etcd://a?cert_file=x", "key_file"),
        ("consul://a?verify=maybe", "true or false"),
    ],
)
def test_urls_whose_error_names_the_cause(url, cause):
    with pytest.raises(ConfigError, match=cause):
        Client(url)


PIECES = [
    "://",
    "@",
    ":",
    ",",
    "/",
    "?",
    "&",
    "=",
    "[",
    "]",
    "%",
    "+",
    " ",
    "a",
    "1",
    "ttl",
    "etcd",
]


@given(
    st.sampled_from(["etcd://", "consul+https://", "memory://", ""]),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=2)),
)
def test_any_url_works_or_is_a_config_error(scheme, pieces):
    with contextlib.suppress(ConfigError):
        assert Client(scheme + "".join(pieces)).backend.endpoints


@pytest.mark.parametrize(
    "value",
    [
        b"10.0.0.5:80",
        b"\xef\xbb\xbf10.0.0.5:80\r\n",
        b'"10.0.0.5:80"',
        b'{"Op":0,"Addr":"10.0.0.5:80","Metadata":null}',
        b'{"Addr":"10.0.0.5:80","Metadata":"text"}',
        b'\xef\xbb\xbf{\r\n "host": "10.0.0.5",\r\n "port": "80",\r\n "unknown": [1]\r\n}\r\n',
        b'{"Address":"10.0.0.5","Port":80,"Tags":null}',
        b'{"address":"10.0.0.5:80"}',
        b'{"host":"10.0.0.5","port":80.0,"weight":1.0}',
    ],
)
def test_foreign_records(value):
    assert decode_instance("web", "a", value) == Instance("web", "10.0.0.5", 80, id="a")


FIELDS = st.sampled_from(
    [
        "Op",
        "Addr",
        "host",
        "port",
        "Metadata",
        "discovery",
        "v",
        "tags",
        "meta",
        "weight",
        "draining",
    ]
)
LEAVES = (
    st.none() | st.integers() | st.floats() | st.text() | st.sampled_from(["a:1", "a", 1, True])
)
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner)
)
DOCUMENTS = st.dictionaries(FIELDS, JSON).map(
    lambda more: json.dumps({"Addr": "a:1", **more}).encode()
)


@given(st.binary() | DOCUMENTS)
def test_any_value_is_an_instance_or_malformed(value):
    found = decode_instance("web", "a", value)
    assert isinstance(found, Instance | Malformed)
    record = decode_record("web", "a", value)
    assert record is None or record.instance == found


ODD_ADDRESSES = [
    "a:0",
    "a:65536",
    "a:000080",
    "a: 80",
    " a:80",
    "a:٨٠",
    ":80",
    "a",
    "a/b:1",
    "::1:80",
]
USUAL = st.fixed_dictionaries(
    {"Addr": st.sampled_from(["a:1", "10.0.0.5:65535", "[::1]:80", "é:080", *ODD_ADDRESSES])},
    optional={
        "Op": st.sampled_from([0, 0, 1]),
        "Metadata": st.sampled_from([None, None, {"k": "v"}]),
        "discovery": st.fixed_dictionaries(
            {},
            optional={
                "tags": st.sampled_from([[], ["a", "b"], [1], None]),
                "meta": st.sampled_from([{}, {"k": "v"}, {"k": "w"}, {"k": 1}]),
                "weight": st.sampled_from([1, 65535, 0, -1, 65536, 2.0, True]),
                "draining": st.sampled_from([False, True, 1]),
            },
        ),
    },
)


@settings(max_examples=1000)
@given(USUAL, st.sampled_from(["a", "a", ""]), st.sampled_from([2, 3, 32]))
def test_the_shortcut_for_usual_records_gives_what_the_long_way_gives(document, id, depth):
    value = json.dumps(document).encode()
    found, expected = (
        decode_instance("web", id, value, depth),
        decode_with(_instance, "web", id, value, depth),
    )
    assert (found, repr(found), hash(found)) == (expected, repr(expected), hash(expected))
    with pytest.raises(AttributeError):
        found.port = 1


def test_a_malformed_record_is_skipped_counted_and_logged_once(etcd, connect, name, caplog):
    deep = b'{"Addr":"a:1","x":' + b"[" * 32 + b"]" * 32 + b"}"
    bad = [b"", b"<html>", b'{"host":"a"}', b"\xff:80", b"{" * 5000, deep, b"a:1" + b" " * 2**20]
    etcd.transact({f"/services/{name}/bad{n}": value for n, value in enumerate(bad)})
    etcd.add_instance(name, "good")
    watcher = connect(etcd, audit_interval=0.5).watch_service(name)
    reaches(watcher, {"good"})
    etcd.put(f"elsewhere-{name}", b"1")
    throughout(TTL / 2, lambda: (watcher.status.skipped, watcher.status.resyncs) == (len(bad), 0))
    assert caplog.text.count("skipping the record") == len(bad)
    roomy = connect(etcd, max_record_bytes="1100000", max_record_depth=33)
    reaches(roomy.watch_service(name), {"good", "bad5", "bad6"})


def test_a_decode_hook_reads_other_formats(memory, connect):
    def decode(name, id, value):
        return Instance(name, *value.decode().split(" "), id=id) if b" " in value else None

    memory.transact({"/services/w/a": b"a 80", "/services/w/b": b"b:80", "/services/w/c": b"c x"})
    watcher = connect(memory, decode=decode).watch_service("w")
    assert (list(watcher.snapshot()), watcher.status.skipped) == (["a", "b"], 1)


def test_a_record_that_watchers_would_skip_is_not_registered(registry, connect):
    with pytest.raises(ConfigError, match="max_record_bytes"):
        connect(registry).register(Instance("web", "a", 80, tags=["x" * 2**20]))


def test_a_watch_that_outgrows_max_entries_keeps_its_snapshot_and_recovers(registry, connect, name):
    registry.put(f"{name}/a", b"1")
    watcher = connect(registry, max_entries=2).watch_prefix(name)
    watcher.wait_ready()
    registry.transact({f"{name}/b": b"1", f"{name}/c": b"1"})
    becomes(watcher, State.STALE, within=TTL + 0.1)
    assert "max_entries=2" in str(watcher.status.last_error) and len(watcher.snapshot()) == 1
    registry.delete(f"{name}/a")
    reaches(watcher, {f"{name}/b": b"1", f"{name}/c": b"1"})


def test_a_prefix_that_outgrows_max_bytes_event_by_event_is_refused(etcd, connect, name):
    watcher = connect(etcd, max_bytes=10_000).watch_prefix(name)
    watcher.wait_ready()
    for n in range(5):  # replacing a value does not add up
        etcd.put(f"{name}/a", bytes([n]) * 6000)
    etcd.put(f"{name}/b", bytes(6000))
    assert "max_bytes" in str(eventually(lambda: watcher.status.last_error))
    assert dict(watcher.snapshot()) == {f"{name}/a": bytes([4]) * 6000}


@pytest.mark.parametrize("growth", ["records", "unreadable records", "one record", "long keys"])
def test_a_watch_is_refused_event_by_event_where_a_new_one_would_be(etcd, connect, name, growth):
    def watch():
        client = connect(etcd, max_bytes=10_000, ttl=1)
        return client.watch_prefix(prefix) if growth == "long keys" else client.watch_service(name)

    def write(n):
        key = {"one record": "a", "long keys": str(n) * 3000}.get(growth, str(n))
        size = {"one record": 3000 * n, "long keys": 0}.get(growth, 3000)
        host = "?" if growth == "unreadable records" else "h"
        etcd.put(prefix + key, json.dumps({"Addr": f"{host}:{n}", "x": "x" * size}).encode())
        return prefix + key

    prefix = f"/services/{name}/"
    (watcher := watch()).wait_ready()
    for n in (1, 2, 3, 3, 3):  # replacing a record does not add up
        write(n)
    watch().wait_ready()
    revision = etcd.revision()
    eventually(lambda: watcher.status.revision >= revision)
    assert watcher.status.last_error is None
    last = write(4)
    becomes(watcher, State.STALE, within=1.1)
    assert "max_bytes=10000" in str(watcher.status.last_error)
    with pytest.raises(Refused):
        watch().wait_ready()
    etcd.delete(last)
    becomes(watcher, State.LIVE)


def test_a_read_over_max_bytes_is_refused(real, connect, name):
    real.put(name, bytes(20_000))
    watcher = connect(real, max_bytes=10_000).watch_prefix(name)
    error = eventually(lambda: watcher.status.last_error)
    assert isinstance(error, Refused) and "max_bytes=10000" in str(error)


class Impostor(Listener):
    def __init__(self, reply, endless):
        super().__init__()
        self._reply, self._endless = reply, endless

    def serve(self, client):
        with client.makefile("rb") as file:
            read_request(file)
        client.sendall(self._reply)
        for _ in range(10_000 * self._endless):
            client.sendall(b" " * 65536)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (http_reply(200, b"<html>Sign in</html>"), "not Consul's"),
        (http_reply(404, b"<html>Not found</html>"), "not Consul's"),
        (http_reply(200, b"<html>", [("X-Consul-Index", "5")]), "not Consul's"),
        (http_reply(200, b"[{}]", [("X-Consul-Index", "5")])[:-2], "truncated"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n\r\n[", "endless"),
    ],
    ids=range(6),
)
def test_a_reply_that_is_not_consuls_is_an_outage_with_its_cause(keep, connect, reply, cause):
    server = keep(Impostor(reply, endless=cause == "endless"))
    watcher = connect(f"consul://{server.address}", max_bytes=2**20).watch_prefix("k/")
    with pytest.raises(NotReady, match=cause):
        watcher.wait_ready(0.7)


def test_a_web_server_on_etcds_port_is_an_outage_with_its_cause(keep, connect):
    server = keep(Impostor(http_reply(400, b"<html>Bad request</html>"), endless=False))
    with pytest.raises(NotReady, match=f"etcd at {server.address} sent a reply that is not HTTP/2"):
        connect(f"etcd://{server.address}").watch_prefix("k/").wait_ready(1.5)
