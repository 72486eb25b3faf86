"""`file://`: edits as people and Kubernetes make them, and files that are wrong."""

import json
import os
import time
from unittest import mock
from urllib.parse import quote

import pytest

from discovery import Client, ConfigError, Instance, NotReady, State
from tests.support.commands import run
from tests.support.waiting import Recorder, becomes, errors_of, eventually, reaches


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "services.json").write_text('{"api": ["a:1"]}')
    return path


def in_place(path, text):
    path.write_text(text)


def keeping_its_size_and_time(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_rename(path, text):
    path.with_name("new").write_text(text)
    os.utime(path.with_name("new"), (1, 1))
    path.with_name("new").replace(path)


def as_a_config_map(path, text):
    """The file is a link through `..data`, which is swapped for a link to a new folder."""
    folder = path.with_name(f"..{len(list(path.parent.iterdir()))}")
    folder.mkdir()
    (folder / path.name).write_text(text)
    for link, target in (("..data", folder.name), (path.name, f"..data/{path.name}")):
        path.with_name("tmp").symlink_to(target)
        path.with_name("tmp").replace(path.with_name(link))


@pytest.mark.parametrize("edit", [in_place, keeping_its_size_and_time, by_rename, as_a_config_map])
def test_an_edit_is_seen_within_a_second_whatever_the_ttl(path, connect, edit):
    edit(path, '{"api": ["a:1"]}')
    watcher = connect(f"file://{path}", ttl=60).watch_service("api")
    recorder = Recorder(watcher)
    for port in (2, 3, 1):
        edit(path, json.dumps({"api": [f"a:{port}"]}))
        reaches(watcher, {f"a:{port}"}, within=1)
    eventually(lambda: len(recorder.steps) == 3)


def test_so_is_the_repair_of_a_file_that_was_broken_for_long(path, connect):
    watcher = connect(f"file://{path}", ttl=600).watch_service("api")
    watcher.wait_ready()
    failures = errors_of(watcher)
    path.write_text("{")
    eventually(lambda: len(failures) >= 8)  # by now an ordinary backoff would be over 3 s
    path.write_text('{"api": ["b:1"]}')
    reaches(watcher, {"b:1"}, within=1)


BROKEN = {
    "": "line 1 column 1",
    '{"api": [\n"a:1",\n"b:': "line 3 column 1",
    '["a:1"]': "must be an object",
    '{"api": "a:1"}': "'api' must have a list",
    '{"api": ["a:1", "b"]}': "instance 2 of 'api': 'b' has no port",
    '{"api": ["http://a:1"]}': "instance 1 of 'api': the address is a URL",
    '{"api": [80]}': "instance 1 of 'api': it must be",
    '{"other": [{"host": "a"}]}': "instance 1 of 'other': it needs a host and a port",
    '{"api": [{"address": "a:1", "wieght": 2}]}': "no field 'wieght'",
    '{"api": [{"address": "a:1", "port": 2}]}': "port is given as both 1 and 2",
    '{"api": [{"address": "a:1", "name": "web"}]}': "name is given as both",
    '{"api": [{"address": "a:1", "tags": "v2"}]}': "list of strings",
    '{"api": ["a:1", {"address": "a:1", "weight": 2}]}': "instance 2 .* has the id 'a:1'",
    '{"api": ["a:1"], "api": ["b:1"]}': "'api' appears twice",
    "[" * 100_000: "nested too deeply|must be an object|Expecting",
}


@pytest.mark.parametrize("text", BROKEN, ids=range(len(BROKEN)))
def test_a_mistake_is_reported_with_its_place(path, connect, text):
    path.write_text(text)
    watcher = connect(f"file://{path}").watch_service("api")
    eventually(lambda: watcher.status.last_error)
    with pytest.raises(NotReady, match=f"services.json .*({BROKEN[text]})"):
        watcher.wait_ready(0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text('{"api": ["b:1", '), "line 1 column 17"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (lambda path: path.write_text('{"api": []}' + " " * 1000), "max_bytes=1000"),
    ],
)
def test_damage_leaves_the_last_snapshot_stale_until_it_is_repaired(path, connect, damage, cause):
    watcher = connect(f"file://{path}", ttl=1, max_bytes=1000).watch_service("api")
    recorder = Recorder(watcher)
    damage(path)
    becomes(watcher, State.STALE, within=1.1)
    assert cause in (error := str(watcher.status.last_error)) and str(path) in error
    assert watcher.select().address == "a:1"
    by_rename(path, '{"api": ["a:1"]}')
    reaches(watcher, {"a:1"}, within=1)
    assert recorder.steps == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_instances_are_read_whole_however_the_file_was_saved(path, connect, encoding):
    fields = {"id": "é", "tags": ["v2"], "meta": {"zone": "a"}, "weight": 3, "draining": True}
    items = [" a:1 ", "a:1", "[::1]:2", {"address": "c:3", "tags": None}]
    items.append({"name": "api", "host": "d", "port": "4", **fields})
    text = json.dumps({"api": items, "none": []}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    client = connect(f"file://{path}")
    assert set(client.watch_service("api").snapshot().values()) == {
        Instance("api", "a", 1),
        Instance("api", "::1", 2),
        Instance("api", "c", 3),
        Instance("api", "d", 4, **fields),
    }
    assert not client.watch_service("none").snapshot()
    assert not client.watch_service("absent").snapshot()


def test_paths_as_people_write_them(path, connect, monkeypatch):
    odd = path.with_name("a b,c@d é@e.json")
    odd.write_bytes(path.read_bytes())
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("HOME", str(path.parent))
    relative = ["services.json", "./services.json", "~/services.json"]
    clients = [connect(f"file://{each}") for each in (odd, quote(str(odd)), *relative)]
    clients.append(connect(f"FILE://localhost{path}?ttl=5"))
    monkeypatch.chdir("/")  # as a daemon does
    for client in clients:
        assert list(client.watch_service("api").snapshot()) == ["a:1"]


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [("file://", {}, "needs a path"), ("file:///a", {"decode": print}, "no decode=")],
)
def test_settings_that_cannot_work(url, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Client(url, **options)


def test_the_commands(path):
    url = f"--url=file://{path}"
    assert run("list", "api", url).stdout == "a:1\n"
    doctor = run("doctor", "--service=api", url)
    assert (doctor.returncode, "warning" in doctor.stdout) == (0, False)
    refused = run("register", "api", "b:1", url, "--", "touch", str(path.with_name("ran")))
    assert (refused.returncode, "cannot register" in refused.stderr) == (2, True)
    assert not path.with_name("ran").exists()


def test_many_watches_of_a_quiet_file_share_their_reads(path, connect):
    client = connect(f"file://{path}")
    watchers = [client.watch_service(f"s{n}") for n in range(30)]
    for watcher in watchers:
        watcher.wait_ready()
    connection, started = client.backend._connection, time.monotonic()
    with mock.patch.object(connection, "_load", wraps=connection._load) as load:
        eventually(lambda: load.call_count > 5)
    assert load.call_count / (time.monotonic() - started) < 20  # each for itself would make 150
    path.write_text('{"s7": ["b:1"]}')
    reaches(watchers[7], {"b:1"}, within=1)


def test_what_a_template_leaves_out_is_empty(path, connect):
    path.write_text('{"db": null, " api ": [null, "a:1"]}')
    client = connect(f"file://{path}")
    assert [list(client.watch_service(name).snapshot()) for name in ("db", "api")] == [[], ["a:1"]]
