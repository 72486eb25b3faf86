"""The contract for watching services, which every backend can do, and for the members."""

import time
from collections.abc import Callable

import pytest

from discovery import DiscoveryError, Instance, NoInstances, State, Unavailable
from discovery.backend import Capability

from .._waiting import TTL, Recorder, becomes, eventually, reaches, repeating, throughout
from ._base import Connect, Fixtures, Operator, needs


class WatchingContract(Fixtures):
    def test_select_raises_only_while_the_service_is_empty(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        watcher = connect(shared_registry).watch_service(name)

        def agrees_with_the_snapshot(n: int) -> None:
            before = watcher.snapshot()
            try:
                watcher.select()
            except NoInstances:
                assert not before or watcher.snapshot() is not before

        with repeating(agrees_with_the_snapshot) as readings:
            eventually(lambda: readings)
            for round in range(15):
                with pytest.raises(NoInstances, match=name):
                    watcher.select()
                ids = {f"{name}-{round}-{n}" for n in range(3)}
                for id in ids:
                    shared_registry.add_instance(name, id, port=8000 + int(id[-1]))
                reaches(watcher, ids, within=TTL)
                assert {watcher.select().id for _ in range(3)} == ids
                for id in ids:
                    shared_registry.remove_instance(name, id)
                reaches(watcher, set(), within=TTL)
        assert watcher.status.resyncs == 0

    def test_a_service_has_its_own_instances_and_listeners_hear_each_step(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        a, b = (Instance(name, "127.0.0.1", port, id=f"{name}-{port}") for port in (81, 82))
        shared_registry.add_instance(name, a.id, a.port)
        shared_registry.add_instance(f"{name}-v2", f"{name}-other", 83)
        recorder = Recorder(connect(shared_registry).watch_service(name))
        shared_registry.add_instance(name, b.id, b.port)
        eventually(lambda: recorder.steps, within=TTL)
        shared_registry.remove_instance(name, a.id)
        eventually(lambda: len(recorder.steps) >= 2, within=TTL)
        assert [
            [list(part.values()) for part in (change.added, change.updated, change.removed)]
            for change in recorder.changes
        ] == [[[a], [], []], [[b], [], []], [[], [], [a]]]

    def test_a_quiet_service_never_reads_stale(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        shared_registry.add_instance(name, name, 80)
        client = connect(shared_registry, audit_interval=1)
        watcher = client.watch_service(name)
        recorder = Recorder(watcher)
        becomes(client.session, State.LIVE)
        throughout(1.5 * TTL, lambda: watcher.status.state is State.LIVE)
        assert client.session.status.state is State.LIVE
        assert (recorder.states, recorder.steps) == ([State.LIVE], [])
        assert (watcher.status.resumes, watcher.status.resyncs) == (0, 0)

    def test_a_service_outlasts_an_outage_and_recovers_within_ttl(
        self, registry: Operator, connect: Connect
    ) -> None:
        registry.add_instance("web", "a", 80)
        client = connect(registry)
        watcher = client.watch_service("web")
        reaches(watcher, {"a"})
        becomes(client.session, State.LIVE)
        registry.stop()
        time.sleep(TTL)
        assert watcher.status.state is client.session.status.state is State.STALE
        assert isinstance(watcher.status.last_error, Unavailable)
        assert watcher.select().id == "a"
        registry.start()
        registry.add_instance("web", "b", 81)
        reaches(watcher, {"a", "b"}, within=TTL)
        becomes(client.session, State.LIVE, within=TTL)

    def test_a_service_is_followed_through_a_wipe(
        self, registry: Operator, connect: Connect
    ) -> None:
        for port in range(1, 21):
            registry.add_instance("web", f"old-{port}", port)
        watcher = connect(registry).watch_service("web")
        reaches(watcher, {f"old-{port}" for port in range(1, 21)})
        registry.wipe()
        registry.add_instance("web", "new", 80)
        reaches(watcher, {"new"}, within=TTL)

    def test_the_members_are_listed_and_at_most_one_leads(
        self, shared_registry: Operator, connect: Connect
    ) -> None:
        needs(shared_registry, Capability.MEMBERS)
        watcher = connect(shared_registry).watch_members()
        becomes(watcher, State.LIVE)
        members = watcher.snapshot()
        assert members and all(key == member.id for key, member in members.items())
        assert sum(bool(member.is_leader) for member in members.values()) <= 1

    def test_what_is_not_claimed_gives_a_clear_error(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        client = connect(shared_registry)
        uses: list[tuple[Capability, Callable[[], object]]] = [
            (Capability.KEYS, lambda: client.watch_prefix(name)),
            (Capability.KEYS, lambda: client.put(name, b"")),
            (Capability.KEYS, lambda: client.delete(name)),
            (Capability.REGISTRATION, lambda: client.register(Instance(name, "127.0.0.1", 80))),
            (Capability.REGISTRATION, lambda: client.registrar(name)),
            (Capability.MEMBERS, lambda: client.watch_members().wait_ready(TTL)),
        ]
        for capability, use in uses:
            if capability in client.backend.capabilities:
                use()
            else:
                with pytest.raises(DiscoveryError, match=capability.value):
                    use()
