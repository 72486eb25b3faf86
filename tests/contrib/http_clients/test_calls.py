"""The requests adapter and the httpx transports, each held to the same tests."""

import copy
import io
import pickle

import httpx
import pytest
import trustme

from discovery import DiscoveryError, NoInstances
from discovery.contrib.httpx import ServiceTransport
from discovery.contrib.requests import session
from tests.support.upstreams import FAILURE, URL, Upstream, reserve_port
from tests.support.waiting import eventually


def test_calls_are_balanced_and_keep_their_url_and_host(upstream, caller, monkeypatch):
    servers, proxy = [upstream(), upstream()], upstream(service="proxy")
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
    call = caller()
    replies = [call(url="http://API.service/a%2Fb?q=1") for _ in range(4)]
    assert {str(reply.url) for reply in replies} == {"http://api.service/a%2Fb?q=1"}
    for server in servers:
        assert server.requests == [(["GET", "/a%2Fb?q=1"], "api.service", b"")] * 2
        assert server.accepted == 1
    assert str(call(url=URL + "moved").url) == URL + "there"


def test_other_hosts_are_called_as_usual(upstream, caller, client):
    server = upstream()
    assert caller()(url=f"http://{server.address}/").status_code == 200
    assert client.watchers == {}


def test_no_instance_is_an_error_of_both_libraries(caller):
    with pytest.raises(FAILURE) as caught:
        caller()()
    assert isinstance(caught.value, DiscoveryError)
    assert isinstance(caught.value.__cause__, NoInstances)


def test_a_connection_that_was_never_made_is_retried_whatever_the_request(bad_then_good):
    _, good, call = bad_then_good("refuse")
    assert call("POST", body=iter([b"only ", b"once"])).status_code == 200
    assert [body for _, _, body in good.requests] == [b"only once"]


@pytest.mark.parametrize("behaviour", ["hang up", "hang", 503])
@pytest.mark.parametrize(("method", "body"), [("GET", None), ("PUT", b"again")])
def test_an_idempotent_request_is_retried_elsewhere(bad_then_good, behaviour, method, body):
    bad, good, call = bad_then_good(behaviour)
    assert call(method, body=body, timeout=0.5).text == str(good.port)
    assert bad.requests == good.requests == [([method, "/"], "api.service", body or b"")]


@pytest.mark.parametrize("behaviour", ["hang up", 503])
@pytest.mark.parametrize(("method", "body"), [("POST", bytes), ("PATCH", bytes), ("PUT", iter)])
def test_what_may_have_been_carried_out_is_not_sent_twice(bad_then_good, behaviour, method, body):
    bad, good, call = bad_then_good(behaviour)
    body = b"x" if body is bytes else iter([b"x"])
    if behaviour == 503:
        assert call(method, body=body).status_code == 503
    else:
        with pytest.raises(FAILURE):
            call(method, body=body)
    assert (len(bad.requests), good.requests) == (1, [])


@pytest.mark.parametrize("library", ["requests"])
def test_requests_rewinds_a_file_and_retries_a_reply_that_breaks_off(bad_then_good):
    _, good, call = bad_then_good("break off")
    assert call("PUT", body=io.BytesIO(b"file")).text == str(good.port)
    assert good.requests[0][2] == b"file"


@pytest.mark.parametrize(("behaviour", "tried"), [(503, 3), ("break off", 3), (500, 9), (404, 9)])
def test_failures_of_the_instance_eject_it_and_others_do_not(bad_then_good, behaviour, tried):
    bad, _, call = bad_then_good(behaviour)
    for _ in range(9):
        try:
            call("POST")
        except FAILURE:
            assert behaviour == "break off"
    assert len(bad.requests) == tried


def test_attempts_are_bounded_and_none_stays_in_flight(upstream, caller, client):
    servers = [upstream(503) for _ in range(4)]
    assert caller(attempts=2)().status_code == 503
    assert sorted(len(server.requests) for server in servers) == [0, 0, 1, 1]
    assert client.watch_service("api").balancer._traffic.get().in_flight == {}


def test_a_key_keeps_a_user_on_one_instance(upstream, caller, client):
    for _ in range(4):
        upstream()
    call = caller(key=lambda request: request.headers["X-User"])
    for user in "abcdef":
        port = client.watch_service("api").select(key=user).port
        assert {call(headers={"X-User": user}).text for _ in range(2)} == {str(port)}


def test_https_verifies_the_name_in_the_url_not_the_address(upstream, caller, discovery_registry):
    authority = trustme.CA()
    right = upstream(certificate=authority.issue_cert("api.service"))
    wrong = upstream(certificate=authority.issue_cert("127.0.0.1", "other.service"))
    call = caller(authority)
    assert {call("POST", "https://api.service/").text for _ in range(4)} == {str(right.port)}
    assert wrong.accepted and wrong.requests == []

    discovery_registry.add("db", right.address)  # a connection checked for api is no use for db
    with pytest.raises(FAILURE, match=r"not valid for 'db\.service'"):
        call(url="https://db.service/")


def test_https_can_verify_each_instances_own_name(upstream, caller):
    authority = trustme.CA()
    upstream(certificate=authority.issue_cert("127.0.0.1"))
    call = caller(authority, server_name=lambda instance: instance.host)
    assert call(url="https://api.service/").status_code == 200


def test_connections_to_an_instance_that_has_left_are_closed(upstream, caller, discovery_registry):
    leaving, call = upstream(), caller()
    call()
    upstream()
    discovery_registry.remove(leaving.instance)
    call()
    eventually(lambda: leaving.connections == 0, within=3)


def test_a_retry_prefers_a_host_that_has_not_been_tried(upstream, caller, discovery_registry, keep):
    for _ in range(4):
        discovery_registry.add("api", f"localhost:{reserve_port(keep)}")
        upstream()
    call = caller(attempts=2)
    assert {call().status_code for _ in range(40)} == {200}


def test_connections_are_kept_alive_to_many_instances(upstream, caller):
    servers, call = [upstream() for _ in range(30)], caller()
    for _ in range(90):
        call()
    assert {(server.accepted, len(server.requests)) for server in servers} == {(1, 3)}


def test_other_hosts_are_called_through_the_proxy_that_is_set(upstream, caller, monkeypatch):
    proxy, near = upstream(service="proxy"), upstream(service="near")
    for name in ("http_proxy", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
    monkeypatch.setenv("no_proxy", "localhost")
    call = caller()
    assert call(url=f"http://{near.address}/a").text == str(proxy.port)
    assert call(url=f"http://localhost:{near.port}/").text == str(near.port)
    assert proxy.requests[0][0] == ["GET", f"http://{near.address}/a"]


def test_an_instance_never_gets_a_proxys_login(upstream, client, keep, monkeypatch):
    server, proxy = upstream(), upstream(service="proxy")
    monkeypatch.setenv("http_proxy", f"http://user:secret@{proxy.address}")
    monkeypatch.setenv("no_proxy", "")
    keep(session(client)).get(URL + "moved")
    assert [each["Proxy-Authorization"] for each in server.headers] == [None, None]


def test_any_name_can_be_called_with_a_host_header_that_servers_take(upstream, caller, client):
    legal, odd = upstream(service="user_api"), upstream(service="Users/V2")
    caller()(url="http://user_api.service/")
    caller()(url="http://user_api.service/", headers={"Host": "mine"})
    balancers = {"users": client.watch_service("Users/V2").balancer}
    caller(balancers=balancers, host_header=lambda instance: instance.address)(
        url="http://users.service/"
    )
    assert [host for _, host, _ in legal.requests + odd.requests] == [
        "user-api.service",
        "mine",
        odd.address,
    ]


def test_the_port_and_the_scheme_can_come_from_the_instance(
    upstream, caller, discovery_registry, keep
):
    authority, without = trustme.CA(), upstream()
    plain, secure = (
        keep(Upstream()),
        keep(Upstream(certificate=authority.issue_cert("api.service"))),
    )
    discovery_registry.add("api", "127.0.0.1:1", ports={"web": plain.port})
    discovery_registry.add(
        "api", "127.0.0.1:2", ports={"web": secure.port}, meta={"secure": "true"}
    )
    call = caller(authority, port="web", tls=lambda instance: instance.meta.get("secure") == "true")
    replies = [call("POST") for _ in range(4)]
    assert {(reply.text, str(reply.url)) for reply in replies} == {
        (str(plain.port), URL),
        (str(secure.port), URL),
    }
    assert without.requests == []


def test_a_session_can_be_copied_but_not_pickled(upstream, client, keep):
    server, original = upstream(), session(client)
    twin = keep(copy.deepcopy(original))
    original.close()
    assert twin.get(URL).text == str(server.port)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(twin)


def test_a_reply_that_is_being_read_outlasts_its_instances_removal(
    upstream, client, keep, discovery_registry
):
    leaving, http = upstream(), keep(httpx.Client(transport=ServiceTransport(client)))
    with http.stream("GET", URL) as reply:
        upstream()
        discovery_registry.remove(leaving.instance)
        http.get(URL)
        assert reply.read() == b"%d" % leaving.port
    eventually(lambda: leaving.connections == 0)


def test_a_watcher_that_was_closed_is_replaced(upstream, caller, client):
    server, call = upstream(), caller()
    call()
    client.watch_service("api").close()
    assert call().text == str(server.port)


def test_a_redirect_that_is_built_from_the_mended_host_header_stays_with_the_service(
    upstream, caller
):
    server = upstream(service="user_api")
    server.moved_to = "http://user-api.service/there"
    assert str(caller()(url="http://user_api.service/moved").url) == "http://user_api.service/there"
