"""Registration for a supervisor, whose services outlive it."""

from collections.abc import Callable

from .._model import Closed, Instance, check_name, check_service_name
from .._threads import closes_aside, now
from .check import Check
from .manager import RegistrationManager
from .ownership import Ownership
from .registration import Registration


class Registrar:
    """Makes the registry's records of one owner match what this process declares.

    While on probation it keeps the healthy records of its predecessor alive, so a slow restart
    removes nothing. Afterwards it removes the owner's records that were not declared.
    """

    def __init__(self, manager: RegistrationManager, ownership: Ownership) -> None:
        self._manager = manager
        self._ownership = ownership

    @property
    def on_probation(self) -> bool:
        return self._ownership.on_probation(now())

    def register(
        self, instance: Instance, check: Check | Callable[[], object] | None = None
    ) -> Registration:
        """Declare an instance. If it equals an inherited record, watchers see no change."""
        return Registration(self._manager, self._open().declare(instance, check, self._ownership))

    def deregister(self, name: str, id: str) -> None:
        """Remove one of the owner's records, declared or inherited, even on probation."""
        name, id = check_service_name(name), check_name(id, "an instance's id")
        key = name, self._manager.advertised_id(name, id)
        self._open().withdraw(self._ownership.deregister(key, now()))

    def restored(self) -> None:
        """Say that everything has been declared, which ends the probation."""
        self._open().end_probation(self._ownership)

    @closes_aside
    def close(self, *, deregister: bool = True) -> None:
        """Withdraw what was declared, or with `deregister=False` leave it to the next process.

        What is left lasts for the rest of its `ttl`.
        """
        if not self._manager.process.inherited:
            records = self._manager.close_ownership(self._ownership, deregister=deregister)
            self._manager.withdraw(records)

    def __enter__(self) -> "Registrar":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        # If the supervisor crashes, its services are still running, so their records stay.
        self.close(deregister=exc_type is None)

    def _open(self) -> RegistrationManager:
        if self._ownership.closed or self._manager.process.inherited:
            raise Closed(f"the registrar {self._ownership.owner!r} is closed in this process")
        return self._manager
