"""The handle on a registered instance."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import attrs

from .._formats import Drain
from .._model import (
    AccessDenied,
    Closed,
    Instance,
    NotReady,
    RegistrationState,
    RegistrationStatus,
    explain,
    within,
)
from .._threads import closes_aside, deadline_after, now
from .check import Check, as_check, shared_check
from .manager import RegistrationManager, withdraw
from .ownership import Ownership
from .record import DesiredRecord

_LISTED = (RegistrationState.VISIBLE, RegistrationState.SUPERSEDED)
_WORST_FIRST = (
    RegistrationState.CLOSED,
    RegistrationState.UNHEALTHY,
    RegistrationState.PENDING,
    RegistrationState.SUPERSEDED,
    RegistrationState.VISIBLE,
)


def register(
    registries: Mapping[RegistrationManager, Ownership | None],
    instance: Instance,
    check: Check | Callable[[], object] | None,
    drains: MutableMapping[str, Drain] | None = None,
) -> "Registration":
    """Declare the instance to every registry, or to none if any of them could never hold it."""
    instances = advertised(list(registries), instance)
    if (check := as_check(check)) and len(registries) > 1:
        check = shared_check(check)
    if len(registries) > 1 and drains is None and not any(registries.values()):
        # An operator's drain in one registry is then written to the others too.
        manager, first = next(iter(instances.items()))
        before = manager.desired.get((first.name, first.id))
        drains = before.shared_drains if before and before.instance else {}
    return Registration(
        {
            manager: manager.declare(instances[manager], check, ownership, drains)
            for manager, ownership in registries.items()
        }
    )


def advertised(
    managers: Sequence[RegistrationManager], instance: Instance
) -> dict[RegistrationManager, Instance]:
    """Return the instance as each registry will list it.

    Every registry gets the same address as the first, unless it has its own `advertise` setting.
    """
    first = managers[0].checked(instance)
    return {each: each.checked(instance if each.settings.advertise else first) for each in managers}


class Registration:
    """Keeps an instance in the registry, and puts it back if it goes missing.

    Only `wait_ready` raises because of a problem with the registry. In a forked child the
    registration counts as closed, and has no effect on the parent's.
    """

    def __init__(self, records: Mapping[RegistrationManager, DesiredRecord]) -> None:
        """`records` has one record for each of the client's registries, each kept independently."""
        self._records = records
        manager, self._record = next(iter(records.items()))
        self._process = manager.process

    @property
    def status(self) -> RegistrationStatus:
        """The current state and last error. With several registries, this is the worst status."""
        statuses = map(self._status_in, self._records)
        return min(statuses, key=lambda each: (_WORST_FIRST.index(each.state), not each.last_error))

    @property
    def instance(self) -> Instance | None:
        """The instance as advertised, or None once the registration is closed.

        A wildcard host is replaced by the real address, and `draining` shows an operator's drain.
        """
        instance = self._record.instance
        if instance and any(each.drain for each in self._records.values()):
            return attrs.evolve(instance, draining=True)
        return instance

    def wait_ready(self, timeout: float | None = 5.0) -> None:
        """Wait until other clients can see the instance as last declared, in every registry.

        Raises `NotReady` with the cause after `timeout` seconds, or `AccessDenied` at once.
        """
        deadline = deadline_after(timeout)
        for manager in self._own_records():
            self._await_listing(manager, deadline)

    def update(
        self,
        *,
        tags: Iterable[str] | None = None,
        meta: Mapping[str, str] | None = None,
        weight: int | None = None,
        draining: bool | None = None,
    ) -> None:
        """Replace the given fields of the instance. `wait_ready` waits until others see that."""
        fields: dict[str, Any] = {
            "tags": tags,
            "meta": meta,
            "weight": weight,
            "draining": draining,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        for manager, record in self._own_records().items():  # check all before changing any
            if record.instance:
                manager.checked(attrs.evolve(record.instance, **given))
        for manager, record in self._records.items():
            manager.amend(record, lambda instance: attrs.evolve(instance, **given))

    def drain(self) -> None:
        """Keep the instance listed but stop it being selected, until `update(draining=False)`."""
        self.update(draining=True)

    @closes_aside
    def close(self) -> None:
        """Withdraw the instance from the registry, unless a newer process has taken its place.

        This waits for the withdrawal if the registry answers. Otherwise it returns within a second,
        and the withdrawal goes on in the background.
        """
        if not self._process.inherited:
            withdraw({manager: [record] for manager, record in self._records.items()})

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Registration of {self._record}, {self.status.state.value}>"

    def _own_records(self) -> Mapping[RegistrationManager, DesiredRecord]:
        if self._process.inherited:
            raise Closed(f"{self._record} was registered by the parent process, not by this one")
        return self._records

    def _status_in(self, manager: RegistrationManager) -> RegistrationStatus:
        if self._process.inherited:
            return RegistrationStatus(state=RegistrationState.CLOSED, last_error=None)
        record = self._records[manager]
        status = record.status(now(), manager.settings.ttl)
        if len(self._records) > 1 and record.healthy and status.state is RegistrationState.PENDING:
            error = status.last_error or NotReady(explain(None))
            return attrs.evolve(status, last_error=within(manager.backend.identity(), error))
        return status

    def _await_listing(self, manager: RegistrationManager, deadline: float) -> None:
        def is_listed() -> bool:
            status = self._status_in(manager)
            if status.state is RegistrationState.CLOSED:
                raise self._record.closed_error()
            if status.state not in _LISTED and isinstance(error := status.last_error, AccessDenied):
                raise AccessDenied(f"cannot register {self._record}: {error}") from error
            return status.state in _LISTED

        if not manager.desired.changed.wait_until(is_listed, deadline):
            error = self._status_in(manager).last_error
            raise NotReady(f"{self._record} is not visible: {explain(error)}") from error
