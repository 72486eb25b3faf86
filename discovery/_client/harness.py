"""Control over a client's background work, for tests and demonstrations."""

from typing import Any

from .._model import Members, State
from .._watch import Aged, Watch
from .client import Client, runtime_of
from .parts import parts_of
from .runtime import Runtime


class Harness:
    """Drives a client from a test, as `MemoryRegistry` does. It is not for production code.

    If the client has several registries, it drives only the first, but `crash` stops them all.
    """

    def __init__(self, client: Client) -> None:
        self._runtimes = runtime_of(client)
        self._all_runtimes = [runtime_of(each) for each in parts_of(client)]

    def hurry(self) -> None:
        """Start the next heartbeat, the next proofs and any waiting reconnects now."""
        self._runtime.heartbeat.thread.wake()  # its answer wakes the watches
        self._runtime.watches.checker.hurry()
        self._runtime.locks.hurry()

    def backdate(self, seconds: float) -> None:
        """Make the running watchers, the session and the locks this much older."""
        for watch in self._runtime.watches.running():
            watch.store.apply(Aged(seconds))
        self._runtime.heartbeat.backdate(seconds)
        self._runtime.locks.backdate(seconds)

    def caught_up(self) -> bool:
        """Whether each running watcher is LIVE, equals the registry, and has told its listeners."""
        return all(map(self._has_caught_up, self._runtime.watches.running()))

    def all_listed(self) -> bool:
        """Whether the registry has a record for each instance that should be registered now."""
        keys = {each.key for each in self._runtime.registrations.desired.all() if each.wanted}
        with self._runtime.failover.use() as link:
            return not keys or keys <= link.connection.listings(keys).keys()

    def knows_its_locks(self) -> bool:
        """Whether the registry agrees with each lock that the client thinks it holds."""
        locks = self._runtime.locks
        for claim in [each for each in locks.claims() if each.token is not None]:
            with locks.failover.use() as link:
                holder = link.connection.view_lock(claim.name, None).holder
            if holder is None or holder.session != claim.tenure.session:
                return False
        return True

    def crash(self) -> None:
        """Stop without telling the registry, as if the process were killed."""
        for each in self._all_runtimes:
            each.get().halt()

    @property
    def _runtime(self) -> Runtime:
        return self._runtimes.get()

    def _has_caught_up(self, watch: Watch[Any]) -> bool:
        position = watch.store.state.position
        if position is None or watch.store.status().state is not State.LIVE:
            return False
        if isinstance(watch.target, Members):
            return True
        with self._runtime.failover.use() as link:
            current = link.connection.confirm(watch.target, position) is not None
        return current and watch.store.listeners.idle(position.snapshot)
