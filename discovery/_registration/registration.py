"""The handle on a registered instance."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from .._model import (
    AccessDenied,
    Closed,
    Instance,
    NotReady,
    RegistrationState,
    RegistrationStatus,
    explain,
)
from .._threads import closes_aside, deadline_after, now
from .manager import RegistrationManager
from .record import DesiredRecord

_LISTED = (RegistrationState.VISIBLE, RegistrationState.SUPERSEDED)


class Registration:
    """Keeps an instance in the registry, and puts it back if it goes missing.

    No method but `wait_ready` raises because of the registry. In a forked child it is closed,
    and has no effect on the parent's.
    """

    def __init__(self, manager: RegistrationManager, record: DesiredRecord) -> None:
        self._manager = manager
        self._record = record

    @property
    def status(self) -> RegistrationStatus:
        if self._manager.process.inherited:
            return RegistrationStatus(state=RegistrationState.CLOSED, last_error=None)
        return self._record.status(now(), self._manager.settings.ttl)

    @property
    def instance(self) -> Instance | None:
        """As advertised, with a wildcard resolved and any operator's drain. None once closed."""
        instance = self._record.instance
        if instance and self._record.drain:
            return attrs.evolve(instance, draining=True)
        return instance

    def wait_ready(self, timeout: float | None = 5.0) -> None:
        """Wait until others can see it as last declared.

        Raise `NotReady` with the cause, or `AccessDenied` at once.
        """
        deadline = deadline_after(timeout)
        changed = self._own_manager().desired.changed
        with changed:
            while (status := self.status).state not in _LISTED:
                error = status.last_error
                if status.state is RegistrationState.CLOSED:
                    raise Closed(f"the registration of {self._record} is closed: register it again")
                if isinstance(error, AccessDenied):
                    raise AccessDenied(f"cannot register {self._record}: {error}") from error
                if now() >= deadline:
                    raise NotReady(f"{self._record} is not visible: {explain(error)}") from error
                changed.wait(min(deadline - now(), 3600))

    def update(
        self,
        *,
        tags: Iterable[str] | None = None,
        meta: Mapping[str, str] | None = None,
        weight: int | None = None,
        draining: bool | None = None,
    ) -> None:
        """Replace the given fields in place. `wait_ready` waits for others to see it."""
        fields: dict[str, Any] = {
            "tags": tags,
            "meta": meta,
            "weight": weight,
            "draining": draining,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        self._own_manager().amend(self._record, lambda instance: attrs.evolve(instance, **given))

    def drain(self) -> None:
        """Stay listed, but be selected no more. `update(draining=False)` undoes it."""
        self.update(draining=True)

    @closes_aside
    def close(self) -> None:
        """Withdraw it, unless a newer process has taken its place.

        This waits for a registry that answers. With one that does not, the withdrawal goes on in
        the background.
        """
        if not self._manager.process.inherited:
            self._manager.withdraw([self._record])

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Registration of {self._record}, {self.status.state.value}>"

    def _own_manager(self) -> RegistrationManager:
        if self._manager.process.inherited:
            raise Closed(f"{self._record} was registered by the parent process, not by this one")
        return self._manager
