"""The contract for `Capability.SESSIONS` and `Capability.REGISTRATION`."""

from typing import Any

from discovery import Instance, RegistrationState, State
from discovery.backend import Capability
from discovery.toolkit import Harness

from .._waiting import TTL, Recorder, eventually, reaches, throughout
from ._base import Connect, Fixtures, Operator, needs


class RegistrationContract(Fixtures):
    def test_an_expired_session_is_replaced_and_no_watcher_minds(
        self, shared_registry: Any, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.SESSIONS)
        client = connect(shared_registry)
        recorder = Recorder(client.watch_service(name))
        first = eventually(lambda: client.session.status.id)
        shared_registry.expire_session(first)
        eventually(lambda: client.session.status.id not in (first, None), within=TTL)
        assert client.session.status.expirations == 1
        assert recorder.states == [State.LIVE]

    def test_a_registered_instance_arrives_whole_and_leaves_on_close(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.REGISTRATION)
        instance = Instance(name, "::1", 8000, tags=["v2", "é"], meta={"zone": "a b"}, weight=3)
        watcher = connect(shared_registry).watch_service(name)
        with connect(shared_registry).register(instance) as registration:
            registration.wait_ready()
            reaches(watcher, {"[::1]:8000": instance})
        assert registration.status.state is RegistrationState.CLOSED
        reaches(watcher, {}, within=TTL / 3)

    def test_a_registration_lasts_exactly_as_long_as_it_is_renewed(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.REGISTRATION)
        owner, watcher = connect(shared_registry), connect(shared_registry).watch_service(name)
        owner.register(Instance(name, "127.0.0.1", 80))
        reaches(watcher, {"127.0.0.1:80"})
        throughout(TTL * 1.5, watcher.snapshot)
        Harness(owner).crash()
        reaches(watcher, set(), within=TTL + 1)  # etcd looks for expired leases twice a second

    def test_services_do_not_reach_into_each_other(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.REGISTRATION)
        client = connect(shared_registry)
        names = [name + tail for tail in ("", "-v2", "/v2", "%2Fv2", ".x", ' "é" ?#&')]
        for each in names:
            client.register(Instance(each, "127.0.0.1", 80, id="../a/b c")).wait_ready()
        for each in names:
            found = list(client.watch_service(each).snapshot().values())
            assert found == [Instance(each, "127.0.0.1", 80, id="../a/b c")]
