"""Records, cache files and pickles, as the releases wrote them."""

import json
import pickle
import pickletools
from urllib.parse import quote, urlencode

import attrs
import pytest

from discovery import NoInstances, State
from discovery.backend import Drain, Record, encode_record
from discovery.testing import MemoryRegistry
from discovery_backends.consul.services import own_meta
from tests.support.commands import invoke
from tests.support.waiting import reaches

from .samples import DATA, FULL, INSTANCES, KEYS, OWNER, PICKLED, WITH_PORTS


def store_the_records(registry, folder=DATA):
    records = json.loads((folder / f"{registry.kind}-records.json").read_bytes())
    if registry.kind == "etcd":
        registry.transact({key: value.encode() for key, value in records.items()})
        return
    for record in records:
        service = {**record["Service"], "Name": record["Service"]["Service"]}
        del service["Service"]
        check = next(each for each in record["Checks"] if each["CheckID"].startswith("service:"))
        service["Check"] = {"CheckID": check["CheckID"], "TTL": "10m", "Status": check["Status"]}
        service["Check"]["Notes"] = check.get("Notes", "")
        registry.http("PUT", "/v1/agent/service/register", service)
        for check in record["Checks"]:
            if check["CheckID"].startswith("_service_maintenance"):
                query = urlencode({"enable": "true", "reason": check.get("Notes", "draining")})
                registry.http(
                    "PUT", f"/v1/agent/service/maintenance/{quote(service['ID'])}?{query}"
                )


def test_records_are_read_whole_and_are_still_their_owners(real, connect):
    store_the_records(real)
    watcher = connect(real).watch_service("released")
    reaches(watcher, INSTANCES)
    connect(real).registrar(OWNER, probation=0)  # it sweeps only what it can read as its own
    reaches(watcher, {})


def test_ports_and_drains_are_read_whole(single, connect):
    store_the_records(single, DATA / "0.2.0")
    client = connect(single)
    reaches(watcher := client.watch_service("ported"), WITH_PORTS)
    listed = invoke("list", "ported", "--all", "--url", single.url).stdout
    assert "drained by ana@ops: disk errors" in listed and "its own record says so" in listed
    connect(single).registrar(OWNER, probation=0)
    reaches(watcher, {})


def test_cache_files_are_found_and_read_whole(connect, tmp_path):
    for file in [*(DATA / "cache").iterdir(), *(DATA / "0.2.0" / "cache").iterdir()]:
        (tmp_path / file.name).write_bytes(file.read_bytes())
        (tmp_path / file.name).chmod(0o600)
    with MemoryRegistry("memory://released") as registry, registry.outage():
        written_at = json.loads(file.read_bytes().splitlines()[0])["proven_at"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("time.time", lambda: written_at + 60)
            client = connect(registry, cache_dir=tmp_path, cache_max_age="365d")
            service, prefix = client.watch_service("released"), client.watch_prefix("released/")
            assert (dict(service.snapshot()), dict(prefix.snapshot())) == (INSTANCES, KEYS)
            assert dict(client.watch_service("ported").snapshot()) == WITH_PORTS
        assert service.status.state is prefix.status.state is State.STALE
        assert service.snapshot().revision == 5
        client.close()


@pytest.mark.parametrize("name", PICKLED)
def test_pickles_open(name):
    value = pickle.loads((DATA / f"{name}.pickle").read_bytes())
    assert (type(value), value) == (type(PICKLED[name]), PICKLED[name])


def test_pickles_with_ports_and_a_status_open():
    snapshot, status = pickle.loads((DATA / "0.2.0" / "snapshot-and-status.pickle").read_bytes())
    assert dict(snapshot) == WITH_PORTS
    assert (status.state, status.entries, status.sources) == (State.LIVE, 3, (status,))


def test_a_pickled_error_opens():
    error = pickle.loads((DATA / "error.pickle").read_bytes())
    assert (type(error), error.args) == (NoInstances, ("none",))


def test_the_release_can_open_an_instance_that_is_pickled_now():
    """Hosts that share a cache are upgraded one at a time."""
    operations = pickletools.genops(pickle.dumps(FULL, protocol=2))
    names = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    known = {"discovery Instance", "discovery._instance Instance", "discovery._instance _Meta"}
    assert names and names <= known


def test_ports_and_a_drain_only_add_to_what_the_release_reads():
    """Fleets upgrade one host at a time. The release ignores fields that it does not know."""
    old = json.loads(encode_record(Record(attrs.evolve(FULL, draining=True), 1)))
    instance = attrs.evolve(FULL, draining=False, ports={"grpc": 9000})
    record = Record(instance, 1, drain=Drain("ana", "why"), acknowledged=True)
    new = json.loads(encode_record(record))
    assert [new["discovery"].pop(name) for name in ("ports", "drain", "ack")] and new == old
    on_consul = own_meta(record)
    assert on_consul.pop("discovery_ports") and on_consul == own_meta(
        Record(attrs.evolve(instance, ports={}), 1)
    )
