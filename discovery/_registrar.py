"""Registration for a supervisor, whose services outlive it."""

from collections.abc import Callable

from ._check import Check
from ._clock import now
from ._desk import Desk
from ._errors import Closed
from ._estate import Estate
from ._instance import Instance, check_name
from ._registration import Registration


class Registrar:
    """Makes the registry's records of one owner match what this process declares.

    While on probation it keeps the healthy records of its predecessor alive, so a slow restart
    removes nothing. Afterwards it removes the owner's records that were not declared.
    """

    def __init__(self, desk: Desk, estate: Estate) -> None:
        self._desk = desk
        self._estate = estate

    @property
    def on_probation(self) -> bool:
        return self._estate.on_probation(now())

    def register(
        self, instance: Instance, check: Check | Callable[[], object] | None = None
    ) -> Registration:
        """Declare an instance. Watchers notice nothing if it was inherited just like this."""
        return Registration(self._desk, self._open().declare(instance, check, self._estate))

    def deregister(self, name: str, id: str) -> None:
        """Remove one of the owner's records, declared or inherited, even on probation."""
        key = check_name(name), check_name(id, "an instance's id")
        self._open().retract(self._estate.deregister(key, now()))

    def restored(self) -> None:
        """Say that everything has been declared, which ends the probation."""
        desk = self._open()
        self._estate.end_probation()
        desk.keeper.thread.wake()

    def close(self, *, deregister: bool = True) -> None:
        """Withdraw what was declared, or with `deregister=False` leave it to the next process.

        What is left lasts for the rest of its `ttl`.
        """
        if not self._desk.inherited:
            self._desk.retract(self._desk.close_estate(self._estate, deregister=deregister))

    def __enter__(self) -> "Registrar":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self.close(deregister=exc_type is None)  # a supervisor's crash is not its services'

    def _open(self) -> Desk:
        if self._estate.closed or self._desk.inherited:
            raise Closed(f"the registrar {self._estate.owner!r} is closed in this process")
        return self._desk
