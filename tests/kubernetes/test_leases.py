"""Locks and elections on Leases."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from discovery import Refused, Unavailable
from discovery_backends.kubernetes.names import lease_name
from testbed.cable import Cable
from testbed.meddlers import http_reply
from tests.support.waiting import TTL, crash, eventually, throughout


def path(name, namespace="default"):
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}".rstrip("/")


def stamp(seconds_ago=0):
    moment = datetime.now(timezone.utc) - timedelta(seconds=seconds_ago)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def put_lease(kubernetes, name, **spec):
    metadata = {"name": name, "annotations": {"theirs": "kept"}}
    body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    kubernetes.call("PATCH", path(name), body | {"spec": spec})


def test_a_holder_that_is_cut_off_stops_before_the_next_begins(kubernetes, connect, keep, name):
    cable = keep(Cable("kubernetes", kubernetes.server))
    first = connect(kubernetes.url_for(server=f"https://{cable.address}")).lock(name)
    second = connect(kubernetes).lock(name)
    assert first.acquire() and not second.acquire(TTL / 2)
    cable.swallow()
    assert second.acquire(2 * TTL) and not first.held and second.token > first.token


def test_tokens_rise_across_a_deleted_lease_and_its_holder_notices(kubernetes, connect, name):
    first, second = connect(kubernetes).lock(name), connect(kubernetes).lock(name)
    assert first.acquire()
    kubernetes.call("DELETE", path(name))
    assert second.acquire(0) and second.token > first.token
    eventually(lambda: not first.held, within=TTL)
    assert not first.release() and second.held and second.release()


@pytest.mark.parametrize("how", ["deleted", "taken over", "labelled"])
def test_a_lease_that_changes_just_before_its_renewal(kubernetes, meddler, connect, name, how):
    def interfere(method, url):
        if method == "PUT":
            meddler.answer, lease = lambda method, url: None, kubernetes.get(path(name))
            lease["metadata"]["labels"]["team"] = "a"
            lease["spec"] |= {"holderIdentity": "other"} if how == "taken over" else {}
            kubernetes.call(*(("DELETE", path(name)) if how == "deleted" else ("PUT", url, lease)))

    lock, meddler.answer = connect(meddler).lock(name), interfere
    assert lock.acquire()
    if how == "labelled":
        throughout(TTL, lambda: lock.held)
        assert kubernetes.get(path(name))["metadata"]["labels"]["team"] == "a"
    else:
        eventually(lambda: not lock.held, within=TTL / 2)
        found = [each["metadata"]["name"] for each in kubernetes.get(path(""))["items"]]
        assert (name in found) == (how == "taken over")


def test_a_write_whose_reply_is_lost_still_counts(kubernetes, meddler, connect, name):
    def lose(url, body):
        if meddler.requests[-1].startswith("POST"):
            meddler.drop_connections()

    meddler.meddle = lose
    lock = connect(meddler).lock(name)
    assert lock.acquire(TTL / 2)
    assert sum(each.startswith("POST") for each in meddler.requests) == 1
    throughout(TTL, lambda: lock.held)


@pytest.mark.parametrize("tries", ["now and then", "once, much later"])
def test_a_crashed_holders_lease_goes_to_one_who_only_tries(kubernetes, connect, name, tries):
    client = connect(kubernetes, ttl=1)
    assert client.lock(name).acquire()
    assert kubernetes.get(path(name))["spec"]["leaseDurationSeconds"] == 2
    crash(client)
    time.sleep(0 if tries == "now and then" else 4)
    lock, started = connect(kubernetes).lock(name), time.monotonic()
    assert eventually(lambda: lock.acquire(0)) if tries == "now and then" else lock.acquire(0)
    assert time.monotonic() - started >= 2


def test_no_wrong_clock_takes_a_lease_from_its_holder(kubernetes, meddler, connect, name):
    def aged(url, body):
        lease = json.loads(body)
        for each in lease["metadata"]["managedFields"]:
            each["time"] = lease["spec"]["renewTime"] = stamp(3600)
        return json.dumps(lease).encode()

    meddler.meddle = aged
    with connect(kubernetes, ttl=2).lock(name):
        assert not connect(meddler).lock(name).acquire(0)


def test_a_lease_with_a_finalizer_is_released_too(kubernetes, connect, name):
    lock, tokens = connect(kubernetes).lock(name), []
    for round in range(3):
        with lock:
            tokens.append(lock.token)
            lease = kubernetes.get(path(name))
            lease["metadata"]["finalizers"] = ["example.com/keep"]
            round or kubernetes.call("PUT", path(name), lease)
    assert tokens == sorted(set(tokens)) and connect(kubernetes).lock(name).acquire(0)


def test_a_waiter_makes_few_requests_for_a_lease_that_is_older_than_the_history(
    kubernetes, meddler, connect, name
):
    put_lease(kubernetes, name, holderIdentity="x", leaseDurationSeconds=2, renewTime=stamp())
    meddler.rewrite = lambda url: url.replace("resourceVersion=", "resourceVersion=1&was=")
    assert connect(meddler).lock(name).acquire(2 * TTL) and len(meddler.requests) < 20


def test_a_release_hands_over_at_once_and_leaves_nothing(kubernetes, connect, namespace):
    url = kubernetes.url_for(namespace=namespace)
    first, second = connect(url, ttl=40).lock("a/b"), connect(url, ttl=40).lock("a/b")
    with ThreadPoolExecutor(1) as pool, first:
        waiting = pool.submit(second.acquire, 5)
        time.sleep(0.3)
        first.release()
        assert waiting.result() and second.release() and first.acquire(0)
    assert kubernetes.get(path("", namespace))["items"] == []


def test_anothers_lease_is_released_but_kept(kubernetes, connect, name):
    put_lease(kubernetes, name, leaseTransitions=4)
    with connect(kubernetes).lock(name):
        pass
    lease = kubernetes.get(path(name))
    assert lease["metadata"]["annotations"] == {"theirs": "kept"}
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseTransitions"]) == ("", 5)


def test_each_name_is_a_lock_of_its_own(kubernetes, connect, namespace):
    names = ["a/b", "a-b", "A/B", "a.b", "a..b", "a_b", "-", "..", "é", "a?x=1", "%2e", "a" * 254]
    client = connect(kubernetes.url_for(namespace=namespace))
    assert all(client.lock(name).acquire(0) for name in [*names, "/" * 511 + "a", "a" * 253])
    assert [lease_name(name) == name for name in names[:4]] == [False, True, False, True]


def test_the_format_of_a_lease_is_version_1(kubernetes, connect):
    identity = f"node_7_v1-{'0' * 32}"
    name = "jobs-nightly-933f0a5ebdb23af5"
    put_lease(kubernetes, name, holderIdentity=identity, leaseDurationSeconds=99)
    election = connect(kubernetes).election("jobs/nightly")
    eventually(lambda: election.leader == "node_7")


def test_a_namespace_that_does_not_exist_is_named(kubernetes, connect):
    with pytest.raises(Refused, match='namespaces "nowhere" not found'):
        connect(kubernetes.url_for(namespace="nowhere")).lock("a").acquire(0)


def test_a_proxys_404_is_not_taken_for_a_missing_lease(meddler, connect, name):
    lock = connect(meddler, ttl=10).lock(name)
    assert lock.acquire()
    meddler.answer = lambda method, url: http_reply(404, b"no route")
    with pytest.raises(Unavailable, match="not an apiserver's"):
        connect(meddler).lock(name).acquire(0)
    assert lock.held


def test_a_real_controller_manager_and_a_lock_exclude_each_other(kubernetes, connect, name):
    def holder():
        return kubernetes.get(path(name))["spec"]["holderIdentity"]

    flags = [f"--leader-elect-resource-name={name}", "--leader-elect-resource-namespace=default"]
    flags += ["--leader-elect-lease-duration=4s", "--leader-elect-renew-deadline=3s"]
    client = connect(kubernetes, ttl=2)
    lock = client.lock(name)
    assert lock.acquire()
    ours, token = holder(), lock.token
    with kubernetes.controller_manager(*flags, "--leader-elect-retry-period=200ms") as rival:
        eventually(lambda: "attempting to acquire" in rival.log.read_text().lower())
        throughout(4, lambda: lock.held and holder() == ours)
        lock.release()
        eventually(lambda: "successfully acquired" in rival.log.read_text().lower())
        observer, theirs = client.election(name), holder()
        assert not lock.acquire(5) and observer.leader == theirs == holder()
        rival.freeze()
        frozen_at = time.monotonic()
        assert lock.acquire(10) and lock.token > token
        assert time.monotonic() - frozen_at > 3  # by when it would have stopped by itself
