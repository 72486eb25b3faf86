"""Registration for a supervisor, whose services outlive it."""

from collections.abc import Callable, Mapping

from .._model import Closed, Instance, check_name, check_service_name
from .._threads import closes_aside, now
from .check import Check
from .manager import RegistrationManager, withdraw
from .ownership import Ownership
from .registration import Registration, register


class Registrar:
    """Makes one owner's records in the registry match what this process declares.

    A new registrar is *on probation* until `restored()` is called or its probation time is over.
    Until then it keeps alive the healthy records that the owner's previous process left, so a slow
    restart removes nothing. Afterwards it removes the owner's records that were not declared.
    """

    def __init__(self, ownerships: Mapping[RegistrationManager, Ownership]) -> None:
        self._ownerships = ownerships
        manager, self._first = next(iter(ownerships.items()))
        self._process = manager.process

    @property
    def on_probation(self) -> bool:
        return any(each.on_probation(now()) for each in self._ownerships.values())

    def register(
        self, instance: Instance, check: Check | Callable[[], object] | None = None
    ) -> Registration:
        """Register an instance. Watchers see no change if the previous process left the same."""
        return register(self._open(), instance, check)

    def deregister(self, name: str, id: str) -> None:
        """Remove one of the owner's records, declared or inherited, even on probation."""
        name, id = check_service_name(name), check_name(id, "an instance's id")
        first, records = next(iter(self._open())), {}
        for manager, ownership in self._ownerships.items():
            key = name, (manager if manager.settings.advertise else first).advertised_id(name, id)
            records[manager] = ownership.deregister(key, now())
        withdraw(records)

    def restored(self) -> None:
        """End the probation, to say that every running instance has been registered again."""
        for manager, ownership in self._open().items():
            manager.end_probation(ownership)

    @closes_aside
    def close(self, *, deregister: bool = True) -> None:
        """Withdraw the declared records, or with `deregister=False` hand them to the next process.

        Records that are handed over stay in the registry for the rest of their `ttl`.
        """
        if not self._process.inherited:
            owned = self._ownerships.items()
            withdraw({at: at.close_ownership(each, deregister=deregister) for at, each in owned})

    def __enter__(self) -> "Registrar":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        # If the supervisor crashes, its services are still running, so their records stay.
        self.close(deregister=exc_type is None)

    def _open(self) -> Mapping[RegistrationManager, Ownership]:
        if self._first.closed or self._process.inherited:
            raise Closed(f"the registrar {self._first.owner!r} is closed in this process")
        return self._ownerships
