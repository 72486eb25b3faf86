"""One odd record never hides another."""

import json

import pytest

from discovery import Instance
from tests.support.commands import invoke
from tests.support.waiting import reaches


def listed(url):
    result = invoke("services", "--json", f"--url={url}")
    assert result.returncode == 0, result.stderr
    rows = map(json.loads, result.stdout.splitlines())
    return {row["service"]: (row["serving"], row["unreadable"]) for row in rows}


@pytest.mark.parametrize("single", ["consul"], indirect=True)
def test_names_that_consul_cannot_be_asked_for_hide_no_service(single, connect):
    hopeless = ["/orders", "a\tb", "a//b", "..", "x" * 5000]
    odd = ["a/b", "a b?c#d", "100%", "é"]
    for number, name in enumerate([*hopeless, *odd, "Orders", "orders", "ORDERS"]):
        single.add_instance(name, str(number))
    expected = dict.fromkeys(hopeless, (0, 1)) | dict.fromkeys([*odd, "consul"], (1, 0))
    assert listed(single.url) == expected | {"orders": (3, 0)}
    assert connect(single).services() == sorted([*expected, "orders"])


@pytest.mark.parametrize("layout", ["kratos", "go-zero"])
def test_a_service_whose_keys_lie_under_anothers_is_listed_by_its_own_name(
    etcd, connect, name, layout
):
    for service, id in [("shop", "1"), ("shop/cart", "2"), ("shop/cart/v2", "3"), ("shop", "z9")]:
        value = json.dumps({"name": service, "endpoints": ["http://h:80"]})
        value, id = (value, id) if layout == "kratos" else ("h:80", id.strip("z"))
        etcd.put(f"/{name}/{service}/{id}", value.encode())
    url = f"{etcd.url}?layout={layout}&root=/{name}"
    assert listed(url) == {"shop": (2, 0), "shop/cart": (1, 0), "shop/cart/v2": (1, 0)}
    assert connect(url).services() == ["shop", "shop/cart", "shop/cart/v2"]


def test_on_consul_kratos_has_its_weight_in_the_meta(consul, connect, name):
    tagged = {"http": {"Address": "http://127.0.0.1:80", "Port": 80}}
    for id in ("50", "0", "none", "heavy"):
        meta = {"weight": id} if id != "none" else {}
        consul.add_instance(name, name + id, Meta=meta, TaggedAddresses=tagged)
    consul.add_instance(name, f"{name}other", Meta={"weight": "50"})
    instances = connect(consul).watch_service(name).snapshot().values()
    assert {each.id.removeprefix(name): (each.weight, each.draining) for each in instances} == {
        "50": (50, False),
        "0": (1, True),
        "none": (100, False),
        "heavy": (100, False),
        "other": (1, False),
    }


@pytest.mark.parametrize("way", ["direct", "shared"])
def test_a_go_micro_record_with_many_endpoints_is_read(etcd, host, connect, name, way):
    field = {"name": "field", "type": "string", "values": None}
    endpoints = [{"name": "Call", "request": {"values": [field] * 40}}] * 300
    node = {"id": "a", "address": "h:80", "metadata": {"notes": "x" * 200_000}}
    value = json.dumps({"name": name, "endpoints": endpoints, "nodes": [node]}).encode()
    etcd.put(f"/micro/registry/{name}/a", value)
    client = connect(etcd, layout="go-micro", share=way == "shared" and host.folder)
    expected = Instance(name, "h", 80, id="a", meta=node["metadata"])
    reaches(watcher := client.watch_service(name), {"a": expected})
    assert watcher.status.shared == (way == "shared")
