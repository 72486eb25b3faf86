"""RBAC: the least that is needed, and rights that come and go."""

import json
import re
from pathlib import Path

import pytest
import yaml

from discovery import AccessDenied, State, Unavailable
from testbed.kubernetes import LEASES, RBAC, SLICES
from tests.support.commands import invoke, python
from tests.support.slices import pod, put
from tests.support.waiting import TTL, Recorder, becomes, errors_of, eventually, reaches

from .test_faults import status


def grant(kubernetes, namespace, resource, *verbs):
    """The server takes a moment to know of it."""
    kubernetes.grant(namespace, resource, *verbs)
    wanted = {"namespace": namespace, "verb": verbs[0], "resource": resource["resources"][0]}
    spec = {"user": "app", "resourceAttributes": wanted | {"group": resource["apiGroups"][0]}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: b'"allowed":true' in kubernetes.call("POST", path, {"spec": spec}))


def test_rights_in_the_watched_namespace_are_enough(kubernetes, connect, namespace):
    grant(kubernetes, namespace, SLICES, "list", "watch")
    client = connect(url := kubernetes.url_for("app"))
    with pytest.raises(AccessDenied, match="Role in the namespace 'default' that allows list and"):
        client.watch_service("api").wait_ready()
    errors = errors_of(watcher := client.watch_service(f"{namespace}/api"))
    put(kubernetes, "api", "a", [pod("a")], namespace=namespace)
    reaches(watcher, {"a"})
    becomes(client.session, State.LIVE)
    assert errors == [] and client.session.status.last_error is None
    assert invoke("doctor", "--service", f"{namespace}/api", "--url", url).returncode == 0
    assert "endpointslices" in invoke("doctor", "--service", "api", "--url", url).stdout


def test_a_right_that_is_withdrawn_is_noticed_and_one_that_is_granted_is_used(
    kubernetes, connect, namespace
):
    put(kubernetes, "api", "a", [pod("a")], namespace=namespace)
    watcher = connect(kubernetes.url_for("app", namespace)).watch_service("api")
    with pytest.raises(AccessDenied):
        watcher.wait_ready()
    kubernetes.grant(namespace, SLICES, "list", "watch")
    reaches(watcher, {"a"})
    kubernetes.revoke(namespace)  # the open watch would go on
    eventually(lambda: isinstance(watcher.status.last_error, AccessDenied), within=TTL)
    assert f"Role in the namespace '{namespace}'" in str(watcher.status.last_error)
    assert set(watcher.snapshot()) == {"a"}


def test_the_right_to_list_alone_is_reported(kubernetes, connect, namespace):
    grant(kubernetes, namespace, SLICES, "list")
    errors = errors_of(watcher := connect(kubernetes.url_for("app", namespace)).watch_service("a"))
    watcher.wait_ready()
    assert "cannot watch resource" in str(eventually(lambda: errors)[0])


def test_a_restart_is_neither_a_denial_nor_an_empty_service(kubernetes, connect, namespace):
    grant(kubernetes, namespace, SLICES, "list", "watch")
    put(kubernetes, "api", "a", [pod("a")], namespace=namespace)
    watcher = connect(kubernetes.url_for("app", namespace), ttl=1).watch_service("api")
    recorder, errors = Recorder(watcher), errors_of(watcher)
    kubernetes.stop()
    kubernetes.start()
    put(kubernetes, "api", "b", [pod("b")], namespace=namespace)
    reaches(watcher, {"a", "b"}, within=TTL)
    assert len(recorder.steps) == 1 and all(isinstance(each, Unavailable) for each in errors)


@pytest.mark.parametrize("readiness", [403, 500, 200])
def test_the_403_of_a_server_that_is_starting_is_no_denial(
    kubernetes, meddler, connect, name, readiness
):
    """With 200, it has become ready between the 403 and the question."""

    def starting(method, url):
        if url != "/readyz":
            return status(403, "forbidden") if asked.count(True) < 1 + (readiness != 200) else None
        asked.append(any("endpointslices" in each for each in meddler.requests[-2:]))
        return status(readiness) if asked.count(True) < 2 else None

    asked, meddler.answer = [], starting
    kubernetes.add_instance(name, "a")
    errors = errors_of(watcher := connect(meddler, ttl=10).watch_service(name))
    watcher.wait_ready()
    assert watcher.select().id == "a" and all(isinstance(each, Unavailable) for each in errors)


def test_a_lock_names_its_role_and_does_without_the_right_to_delete(kubernetes, connect, namespace):
    lock = connect(kubernetes.url_for("app", namespace)).lock("job")
    with pytest.raises(AccessDenied, match=r"on leases in the API group coordination\.k8s\.io"):
        lock.acquire()
    grant(kubernetes, namespace, LEASES, "get", "create", "update")
    for _ in range(2):
        assert lock.acquire(0) and lock.release()


def test_the_role_and_the_example_of_the_manual_work_as_written(kubernetes, connect, name):
    page = (Path(__file__).parents[2] / "docs" / "kubernetes.md").read_text()
    page = page.replace("payments/", f"{name}/").replace("namespace: shop", f"namespace: {name}")
    kubernetes.add_namespace(name)
    for each in yaml.safe_load_all(re.search("```yaml\n(.*?)```", page, re.S)[1]):
        kubernetes.call("POST", f"{RBAC}/{name}/{each['kind'].lower()}s", each)
    accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
    kubernetes.call("POST", accounts, {"metadata": {"name": "web"}})
    token = json.loads(kubernetes.call("POST", f"{accounts}/web/token", {}))["status"]["token"]
    put(kubernetes, "api", "a", [pod("a")], namespace=name)
    url = kubernetes.url_for({"token": token}, name)
    code = re.search(r'```python title="caller.py"\n(.*?)```', page, re.S)[1]
    assert python(code.replace("kubernetes://", url)).stdout == "10.1.0.1:80 State.LIVE\n"
    with connect(url).lock("job"):
        assert not connect(url).lock("job").acquire(0.2)
    assert kubernetes.get(f"/apis/coordination.k8s.io/v1/namespaces/{name}/leases")["items"] == []


def test_a_denial_is_quoted_even_if_the_readiness_is_hidden(meddler, connect):
    meddler.answer = lambda method, url: status(403, "not through this proxy")
    with pytest.raises(Unavailable, match="not through this proxy"):
        connect(meddler).services()
