"""The guarantees, while the apiserver, its etcd or the way to it fails."""

import json
import time

import pytest

from discovery import NotReady, Refused, State, Unavailable
from discovery.backend import HistoryGone, Overloaded
from testbed.meddlers import http_reply
from tests.support.slices import pod, put
from tests.support.waiting import (
    TTL,
    Recorder,
    becomes,
    errors_of,
    eventually,
    reaches,
    repeating,
    throughout,
)


def status(code, message="", **headers):
    body = json.dumps({"kind": "Status", "code": code, "message": message}).encode()
    return http_reply(code, body, [(key.replace("_", "-"), text) for key, text in headers.items()])


@pytest.fixture
def watcher(kubernetes, meddler, connect, name):
    kubernetes.add_instance(name, "a")
    reaches(watcher := connect(meddler).watch_service(name), {"a"})
    eventually(lambda: any("watch=" in each for each in meddler.requests))
    return watcher


@pytest.mark.parametrize("part", ["apiserver", "etcd"])
def test_a_freeze_reads_stale_within_ttl(kubernetes, connect, name, part):
    kubernetes.add_instance(name, "a")
    reaches(watcher := (client := connect(kubernetes)).watch_service(name), {"a"})
    (kubernetes if part == "apiserver" else kubernetes.etcd).server.freeze()
    time.sleep(TTL)
    assert watcher.status.state is State.STALE and watcher.select().id == "a"
    assert "did not answer in time" in str(watcher.status.last_error)
    becomes(client.session, State.STALE)
    kubernetes.start()
    kubernetes.add_instance(name, "b")
    reaches(watcher, {"a", "b"}, within=TTL)


def test_a_dropped_stream_is_resumed(kubernetes, meddler, watcher, name):
    meddler.drop_connections()
    kubernetes.add_instance(name, "b")
    reaches(watcher, {"a", "b"}, within=TTL)
    assert (watcher.status.resumes, watcher.status.resyncs) == (1, 0)


def test_a_410_inside_the_stream_leads_to_a_resync(kubernetes, meddler, watcher, name):
    errors, recorder = errors_of(watcher), Recorder(watcher)

    def once(url):
        if "watch=" in url:
            meddler.rewrite = lambda url: url
            return url.replace("resourceVersion=", "resourceVersion=1&was=")
        return url

    meddler.rewrite = once
    meddler.drop_connections()
    eventually(lambda: watcher.status.resyncs == 1)
    assert isinstance(errors[-1], HistoryGone) and "too old" in str(errors[-1])
    kubernetes.add_instance(name, "b")
    reaches(watcher, {"a", "b"})
    assert len(recorder.steps) == 1


@pytest.mark.parametrize("change", ["added", "removed", "edited"])
def test_a_mute_stream_is_repaired(kubernetes, meddler, watcher, name, change):
    meddler.muted, before = True, watcher.snapshot()
    if change == "removed":
        kubernetes.remove_instance(name, "a")
    else:
        kubernetes.add_instance(name, "b" if change == "added" else "a", 81)
    time.sleep(TTL)
    assert watcher.status.state is State.STALE or watcher.snapshot() is not before
    eventually(lambda: watcher.status.repairs == 1 and watcher.snapshot() != before)


def test_a_stream_that_the_server_ends_is_no_fault(kubernetes, meddler, connect, name):
    meddler.rewrite = lambda url: url.replace("watch=true", "watch=true&timeoutSeconds=1")
    errors = errors_of(watcher := connect(meddler).watch_service(name))
    watcher.wait_ready()
    eventually(lambda: sum("watch=" in each for each in meddler.requests) == 3)
    kubernetes.add_instance(name, "a")
    reaches(watcher, {"a"})
    assert errors == []


def test_changes_to_a_slice_that_change_no_instance_keep_it_live(kubernetes, connect, name):
    put(kubernetes, name, "a", [pod("a")])
    recorder = Recorder(watcher := connect(kubernetes).watch_service(name))
    with repeating(lambda n: put(kubernetes, name, "a", [pod("a") | {"hostname": f"h{n}"}]), 0.1):
        throughout(1.2 * TTL, lambda: watcher.status.state is State.LIVE)
    assert (recorder.steps, watcher.status.resyncs) == ([], 0)


def test_a_429_is_waited_out_for_as_long_as_it_says(meddler, watcher):
    errors, asked_at = errors_of(watcher), []

    def refuse(method, url):
        if "watch=" in url:
            asked_at.append(time.monotonic())
            return status(429, "too many", Retry_After="2") if len(asked_at) == 1 else None
        return None

    meddler.answer = refuse
    meddler.drop_connections()
    eventually(lambda: len(asked_at) == 2)
    assert asked_at[1] - asked_at[0] >= 2 and isinstance(errors[-1], Overloaded)


ODD_REPLIES = {
    "a login page": http_reply(200, b"<html>"),
    "an empty object": http_reply(200, b"{}"),
    "a status": status(200),
    "a proxy's 404": http_reply(404, b"not found"),
    "a proxy's 502 that echoes": http_reply(502, b"Authorization: Bearer secret"),
    "a 500": status(500, "etcd is down"),
    "a 504": status(504, "timeout"),
}


@pytest.mark.parametrize("reply", ODD_REPLIES)
def test_an_odd_reply_never_reads_as_an_empty_service(meddler, watcher, reply):
    errors = errors_of(watcher)
    meddler.answer = lambda method, url: ODD_REPLIES[reply]
    meddler.drop_connections()
    eventually(lambda: len(errors) >= 3)
    assert set(watcher.snapshot()) == {"a"}
    assert not any("unexpected" in str(each) or "secret" in str(each) for each in errors)
    meddler.answer = lambda method, url: None
    eventually(lambda: watcher.status.last_error is None)


def test_a_watch_that_ends_at_once_is_not_repeated_without_a_pause(meddler, watcher):
    errors = errors_of(watcher)
    meddler.answer = lambda method, url: http_reply(200, b"") if "watch=" in url else None
    meddler.drop_connections()
    time.sleep(1)
    assert sum("watch=" in each for each in meddler.requests) < 12
    eventually(lambda: "ended a watch at once" in str(errors[-1]))


def test_a_service_over_a_limit_is_refused(kubernetes, connect, name):
    put(kubernetes, name, "a", [pod(f"p{n}") for n in range(100)])
    for option, limit in {"max_bytes": 2000, "max_entries": 9}.items():
        with pytest.raises(Refused, match=option):
            connect(kubernetes, **{option: limit}).watch_service(name).wait_ready()


def test_after_a_restore_of_etcd_it_is_stale_until_the_apiserver_restarts(
    kubernetes, connect, name
):
    kubernetes.add_instance(name, "kept")
    kubernetes.add_instance(name, "restored")
    kubernetes.etcd.back_up()
    eventually(lambda: kubernetes.is_ready(kubernetes.server))
    kubernetes.remove_instance(name, "restored")
    for port in range(1, 30):
        kubernetes.add_instance(name, "ghost", port)
    reaches(watcher := connect(kubernetes).watch_service(name), {"kept", "ghost"})
    kubernetes.etcd.restore()
    try:
        time.sleep(TTL)
        assert watcher.status.state is State.STALE
        eventually(lambda: "Restart every apiserver" in str(watcher.status.last_error))
        with pytest.raises(NotReady, match="restored from a backup"):
            connect(kubernetes).watch_service(name).wait_ready(1)
        for _ in range(40):  # etcd's revision passes that of the cache
            kubernetes.touch()
        throughout(
            TTL, lambda: watcher.status.state is State.STALE or "ghost" not in watcher.snapshot()
        )
    finally:
        kubernetes.stop()
        kubernetes.start()
    reaches(watcher, {"kept", "restored"}, within=TTL)


def test_a_list_that_etcd_contradicts_is_not_believed(meddler, connect, watcher, name):
    """So lists are after a restore of etcd 3.5, once its revision has caught up."""

    def other_version(url, body):
        found = json.loads(body) if "labelSelector" in url else {"items": []}
        for each in found["items"]:
            each["metadata"]["resourceVersion"] = "5"
        return json.dumps(found).encode() if found["items"] else None

    meddler.meddle = other_version
    with pytest.raises(NotReady, match="disagrees with its etcd") as caught:
        connect(meddler).watch_service(name).wait_ready(1)
    assert isinstance(caught.value.__cause__, Unavailable)


def test_close_is_prompt_under_a_frozen_apiserver(kubernetes, connect, name):
    (client := connect(kubernetes, ttl=30)).watch_service(name).wait_ready()
    assert client.lock(name).acquire()
    kubernetes.server.freeze()
    started = time.monotonic()
    client.close()
    assert time.monotonic() - started < 1
