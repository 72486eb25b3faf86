"""`watch_config`."""

import logging
import stat
import threading
import time

import pydantic
import pytest

from discovery import AccessDenied, Closed, ConfigError, NotReady, State
from discovery.contrib.prometheus import DiscoveryCollector
from discovery.toolkit import AppClient
from testbed.cable import Cable
from testbed.etcd import Etcd
from tests.support.commands import python
from tests.support.waiting import TTL, becomes, eventually, repeating, throughout


class Settings(pydantic.BaseModel, frozen=True):
    limit: int
    beta: bool = False


@pytest.fixture
def client(discovery_registry):
    return discovery_registry.client()


def test_a_later_prefix_wins_and_parse_runs_once_per_change_off_the_readers_thread(
    discovery_registry, client
):
    def parse(texts):
        calls.append(threading.current_thread())
        return texts

    client.write({"base/a": "1", "base/b": "1", "app/b": "2", "app/deep/c": "é", "apple/d": "3"})
    calls, heard, config = [], [], client.watch_config(["base/", "app/"], parse=parse)
    config.subscribe(heard.append)
    assert config.value == {"a": "1", "b": "2", "deep/c": "é"}
    discovery_registry.put("base/b", "hidden")
    discovery_registry.delete("app/b")
    discovery_registry.compact()
    assert config.value is config.value and [each["b"] for each in heard] == ["2", "hidden"]
    assert len(calls) == 2 and threading.current_thread() not in calls


def test_one_write_is_seen_whole(registry, connect, name):
    def whole(number):
        assert len(set(config.value.values())) <= 1 and len(config.value) in (0, 20)

    client, seen = connect(registry), []
    config = client.watch_config([f"{name}/base/", f"{name}/app/"])
    config.subscribe(seen.append)
    with repeating(whole):
        for round in range(20):
            client.write({f"{name}/app/{n}": str(round) for n in range(20)})
        eventually(lambda: seen and seen[-1].get("0") == "19")
    assert all(len(set(each.values())) <= 1 for each in seen)


def test_a_pydantic_model_meets_a_bad_edit(registry, connect, name, caplog):
    (client := connect(registry, ttl=1)).put(f"{name}/limit", "5\n")
    config, heard = client.watch_config(f"{name}/", parse=Settings.model_validate), []
    config.subscribe(heard.append)
    assert config.value == Settings(limit=5)
    client.write({f"{name}/limit": "s3cret", f"{name}/beta": "true"})
    becomes(config, State.STALE, within=TTL)
    throughout(1.2, lambda: config.status.state is State.STALE and config.value.limit == 5)
    status = config.status
    assert isinstance(status.last_error.__cause__, pydantic.ValidationError) and status.age > 1.2
    assert "'beta', 'limit'" in str(status.last_error) and "s3cret" not in str(status.last_error)
    lines = [each for each in caplog.records if "configuration" in each.getMessage()]
    assert [each.levelno for each in lines] == [logging.WARNING] and "s3cret" not in caplog.text
    new = connect(registry, ready_timeout=600).watch_config(
        f"{name}/", parse=Settings.model_validate
    )
    with pytest.raises(NotReady, match="parse raised ValidationError") as caught:
        _ = new.value
    assert isinstance(caught.value.__cause__, pydantic.ValidationError)
    client.put(f"{name}/limit", "7")
    becomes(config, State.LIVE, within=TTL)
    eventually(lambda: len(heard) > 1)
    assert heard == [Settings(limit=5), Settings(limit=7, beta=True)]
    assert config.status.last_error is None


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyError])
def test_an_edit_that_is_undone_is_no_change(discovery_registry, client, error):
    def parse(texts):
        if texts:
            raise error
        return

    (config := client.watch_config("app/", parse=parse)).subscribe((heard := []).append)
    assert config.value is None
    discovery_registry.put("app/a", "1")
    assert config.status.state is State.STALE
    discovery_registry.delete("app/a")
    assert (config.status.state, heard) == (State.LIVE, [None])


def test_values_as_tools_save_them(discovery_registry, client):
    client.write({"app/": "", "app/folder/": "", "app/marked": "\ufeff1", "app/empty": ""})
    config = client.watch_config("app/")
    assert config.value == {"marked": "1", "empty": ""}
    with pytest.raises(TypeError):
        config.value["marked"] = "2"
    discovery_registry.put("app/binary", b"\xff")
    assert "'binary' is not UTF-8" in str(config.status.last_error)


@pytest.mark.parametrize(
    "prefixes",
    [
        *["app", ["base/", "app"], "app/ ", "app/*", "a/,b/", "a/ b/", "'a/'", [], {"a/", "b/"}],
        *[[1], "", " ", ["base/", ""]],
    ],
)
def test_prefixes_that_would_be_misread_are_refused(client, prefixes):
    with pytest.raises(ConfigError, match="prefix"):
        client.watch_config(prefixes)


def test_a_reader_who_comes_while_a_bad_value_is_being_logged_gets_the_reason(client, monkeypatch):
    is_logging = threading.Event()
    monkeypatch.setattr(
        "discovery._keys.config.log.warning", lambda *_: (is_logging.set(), time.sleep(0.3))
    )
    config = client.watch_config("app/", parse=lambda texts: 1 / 0)
    assert config.status and is_logging.wait(30)
    with pytest.raises(NotReady, match="parse raised ZeroDivisionError"):
        _ = config.value


def test_no_value_is_made_from_only_some_of_the_prefixes(keep, connect):
    (etcd := keep(Etcd())).secure(app=[("READ", "base/")])
    config = connect(etcd.url_for("app"), ready_timeout=60).watch_config(["base/", "app/"])
    with pytest.raises(AccessDenied, match="app/"):
        _ = config.value


def test_an_outage_reads_stale_in_the_status_and_the_metrics(discovery_registry, client):
    client.put("app/a", "1")
    becomes(config := client.watch_config("app/"), State.LIVE)
    with discovery_registry.outage():
        assert config.status.state is State.STALE and config.value == {"a": "1"}
        samples = [s for each in DiscoveryCollector(client).collect() for s in each.samples]
        states = [s.labels for s in samples if s.name == "discovery_watch_state" and s.value]
        assert [(each["kind"], each["state"]) for each in states] == [("configuration", "stale")]
    assert config.status.state is State.LIVE


def test_it_closes_apart_from_other_watchers_and_with_its_client(client):
    watcher, first, second = client.watch_prefix("app/"), *map(client.watch_config, ["app/"] * 2)
    assert first.value == second.value == watcher.snapshot()
    first.close()
    watcher.close()
    client.put("app/a", "1")
    eventually(lambda: second.value == {"a": "1"})
    client.close()
    for each in (first, second):
        with pytest.raises(Closed):
            _ = each.value


def test_an_apps_config_follows_it_to_a_tests_registry(discovery_registry, memory, keep):
    memory.put("app/a", b"real")
    discovery_registry.put("app/a", "test")
    app = AppClient(memory.url, {})
    config = keep(app.client).watch_config("app/")
    assert config.value == {"a": "real"}
    with AppClient.redirect(discovery_registry.url):
        assert config.value == {"a": "test"}


def test_through_the_relay_and_from_a_private_disk_cache(real, host, keep, connect, name, tmp_path):
    real.put(f"{name}/limit", b"5")
    cable, options = keep(Cable(real.kind, real.server)), {"cache_dir": tmp_path / "cache"}
    config = connect(cable, share=host.folder, **options).watch_config(f"{name}/")
    eventually(lambda: config.status.shared and config.value == {"limit": "5"})
    (file,) = eventually(lambda: list(tmp_path.glob("cache/*.snapshot")))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    cable.cut()
    config = connect(cable, **options).watch_config(f"{name}/", parse=Settings.model_validate)
    assert config.value.limit == 5 and config.status.state is State.STALE


@pytest.mark.parametrize("idle", [0, 1.2])
def test_a_forked_child_has_its_parents_last_good_value_and_hears_the_next(etcd, name, idle):
    program = """
        import os, sys, time, discovery
        from waiting import eventually
        url, key, idle = sys.argv[1], sys.argv[2] + "/n", float(sys.argv[3])
        (client := discovery.Client(url, ttl=1)).put(key, "1")
        config = client.watch_config(key[:-1], parse=lambda texts: int(texts["n"]))
        assert config.value == 1
        client.put(key, "bad")
        eventually(lambda: config.status.state.value == "stale")
        if os.fork() == 0:
            time.sleep(idle)
            assert "invalid" in str(config.status.last_error) and config.value == 1
            config.subscribe((heard := []).append)
            eventually(lambda: heard)
            client.put(key, "2")
            eventually(lambda: heard == [1, 2] and config.status.state.value == "live")
            sys.exit()
        assert os.wait()[1] == 0
    """
    python(program, etcd.url, name, str(idle))


def test_a_write_under_one_prefix_is_whole_although_another_lies_inside_it(
    discovery_registry, client
):
    client.write({"app/a": "1", "app/prod/b": "1"})
    (config := client.watch_config(["app/", "app/prod/"])).subscribe((heard := []).append)
    assert config.value == {"a": "1", "b": "1", "prod/b": "1"}
    client.write({"app/a": "2", "app/prod/b": "2"})
    discovery_registry.settle()
    assert [set(each.values()) for each in heard] == [{"1"}, {"2"}]


def test_a_bad_edit_in_the_disk_cache_does_not_end_the_wait(memory, connect, tmp_path):
    memory.put("app/limit", b"bad")
    with connect(memory, cache_dir=tmp_path) as client:
        client.watch_prefix("app/").wait_ready()
        eventually(lambda: list(tmp_path.glob("*.snapshot")))
    memory.stop()
    memory.put("app/limit", b"1")
    threading.Timer(0.3, memory.start).start()
    config = connect(memory, cache_dir=tmp_path).watch_config("app/", parse=Settings.model_validate)
    assert config.value.limit == 1
