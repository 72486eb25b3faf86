"""A URL's host has no case, and a service's name may have."""

from unittest import mock

import pytest

from discovery import AccessDenied
from tests.support.upstreams import FAILURE, Upstream
from tests.support.waiting import eventually


@pytest.fixture
def client(real, connect):
    return connect(real)


@pytest.mark.parametrize("url", ["http://{}UserService.service", "HTTP://{}USERSERVICE.Service./"])
def test_a_name_with_capitals_is_reached(real, caller, keep, name, url):
    real.add_instance(f"{name}UserService", name, (server := keep(Upstream())).port)
    assert caller()(url=url.format(name)).text == str(server.port)


@pytest.mark.parametrize("real", ["etcd"], indirect=True)
class TestWhereCaseMatters:
    @pytest.fixture
    def serve(self, real, keep, name):
        def serve(spelling):
            real.add_instance(name + spelling, "a", (server := keep(Upstream())).port)
            return str(server.port)

        return serve

    def test_one_that_registers_later_is_found(self, caller, serve, name):
        def answer():
            try:
                return call(url=f"http://{name}Late.service").text
            except FAILURE:
                return None

        call = caller()
        assert answer() is None
        assert serve("Late") == eventually(answer, within=10)

    def test_the_lower_case_one_wins_and_keeps_its_calls(self, real, caller, client, serve, name):
        port, _, call = serve("orders"), serve("Orders"), caller()
        assert call(url=f"http://{name}Orders.service").text == port
        real.remove_instance(f"{name}orders", "a")
        eventually(lambda: not client.watch_service(f"{name}orders").snapshot())
        with pytest.raises(FAILURE, match="no instance"):
            call(url=f"http://{name}Orders.service")

    def test_two_spellings_are_an_error_that_names_both(self, caller, serve, name):
        serve("Orders"), serve("ORDERS")
        with pytest.raises(FAILURE, match=f"'{name}ORDERS' and '{name}Orders' differ only"):
            caller()(url=f"http://{name}Orders.service")

    def test_without_a_list_of_services_the_watched_one_is_found(
        self, caller, client, serve, name, monkeypatch
    ):
        monkeypatch.setattr(client, "services", mock.Mock(side_effect=AccessDenied("no right")))
        port = serve("Orders")
        client.watch_service(f"{name}Orders")
        assert caller()(url=f"http://{name}Orders.service").text == port

    def test_calls_to_a_missing_service_seldom_list_the_registry(self, caller, client, monkeypatch):
        monkeypatch.setattr(client, "services", listing := mock.Mock(wraps=client.services))
        monkeypatch.setattr("discovery.contrib._http.LISTING_PAUSE", 60)
        call = caller()
        for _ in range(20):
            with pytest.raises(FAILURE, match="no instance"):
                call(url="http://missing.service")
        assert listing.call_count == 1
