"""The contract for `Capability.LOCKS`."""

import time
from concurrent.futures import ThreadPoolExecutor

from discovery.backend import Capability

from .._waiting import TTL, eventually, throughout
from ._base import Connect, Fixtures, Operator, needs


class LocksContract(Fixtures):
    def test_a_lock_excludes_clients_and_threads_and_its_token_rises(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.LOCKS)
        one, other = connect(shared_registry), connect(shared_registry)
        common, inside, tokens = one.lock(name), [], []

        def work(number: int) -> None:
            with (common, common, one.lock(name), other.lock(name))[number % 4] as lock:
                inside.append(number)
                tokens.append(lock.token or 0)
                time.sleep(0.005)
                assert lock.held and inside == [number]
                inside.pop()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(24)))
        assert tokens == sorted(set(tokens)) and len(tokens) == 24 and not common.held

    def test_a_lock_is_kept_for_as_long_as_it_is_held(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.LOCKS)
        rival = connect(shared_registry).lock(name)
        with connect(shared_registry).lock(name) as lock:
            assert not rival.acquire(0) and not rival.acquire(TTL)
            throughout(TTL / 2, lambda: lock.held)
        assert rival.acquire(0) and rival.release()

    def test_an_election_has_one_leader_whom_all_know_and_a_close_hands_over(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.LOCKS)
        first = connect(shared_registry).election(name, "first")
        token = eventually(lambda: first.token)
        second = connect(shared_registry).election(name, "second é")
        observer = connect(shared_registry).election(name)
        eventually(lambda: first.leader == second.leader == observer.leader == "first")
        assert (second.is_leader, observer.is_leader, second.token) == (False, False, None)
        first.close()
        assert not first.is_leader
        assert eventually(lambda: second.token, within=TTL / 2) > token
        eventually(lambda: observer.leader == "second é")
        second.close()
        eventually(lambda: observer.leader is None, within=TTL / 2)
