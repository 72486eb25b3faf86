"""A client's registrations in one process."""

import time
from collections.abc import Callable, Collection, Mapping, MutableMapping

from .._connection import Failover, Heartbeat
from .._formats import Drain, Record
from .._model import Closed, ConfigError, Instance, Unavailable, client_closed, split_address
from .._threads import CallbackPool, Process, Scheduler, now
from ..backend import Backend
from .check import Check
from .desired import DesiredState
from .host import as_advertised
from .ownership import Ownership
from .reconciler import Reconciler
from .record import DesiredRecord

CLOSE_TIMEOUT = 0.6  # how long a close waits for a registry that does not answer
CLOSE_EXTENSION = 0.25  # how much longer it waits for a registry that does answer


class RegistrationManager:
    """Checks what the application asks for, and starts the threads that carry it out."""

    def __init__(
        self,
        backend: Backend,
        failover: Failover,
        heartbeat: Heartbeat,
        scheduler: Scheduler,
        pool: CallbackPool,
    ) -> None:
        self.settings = backend.settings
        self.process = Process()
        self.desired: DesiredState = DesiredState(self._wake, scheduler, pool)
        self._ownerships: dict[str, Ownership] = {}
        self.reconciler = Reconciler(
            backend,
            failover,
            self.desired,
            lambda: list(self._ownerships.values()),
            heartbeat,
            scheduler,
            pool,
        )
        self.backend = backend
        self._heartbeat = heartbeat
        self._scheduler = scheduler
        self._closed = False

    def checked(self, instance: Instance) -> Instance:
        """Return the instance as advertised. Raises `ConfigError` if it could never be stored."""
        if not isinstance(instance, Instance):
            raise ConfigError(f"expected a discovery.Instance, not {instance!r}")
        self.backend.check(Record(instance := as_advertised(self.backend, instance), 0))
        return instance

    def declare(
        self,
        instance: Instance,
        check: Check | None,
        ownership: Ownership | None,
        drains: MutableMapping[str, Drain] | None,
    ) -> DesiredRecord:
        with self.desired.changed:  # without the lock, an owner's incarnation could change
            if ownership:
                wanted = Record(instance, ownership.incarnation, ownership.owner)
            else:
                wanted = Record(instance, time.time_ns())
            self.backend.check(wanted)
            shortage = self._start(ownership)
            record = self.desired.declare(wanted, check, drains)
            if shortage:
                self.desired.fail([record], shortage, hidden=False)
            return record

    def advertised_id(self, name: str, id: str) -> str:
        """Return the id that an instance is listed under, which differs for a wildcard address."""
        try:
            instance = Instance(name, *split_address(id))
        except ConfigError:
            return id
        is_default = instance.id == id and self.desired.get((name, id)) is None
        return as_advertised(self.backend, instance).id if is_default else id

    def amend(self, record: DesiredRecord, change: Callable[[Instance], Instance]) -> None:
        def checked(instance: Instance) -> Instance:
            changed = change(instance)
            self.backend.check(Record(changed, record.incarnation, record.owner))
            return changed

        self.desired.amend(record, checked)

    def await_withdrawal(self, records: Collection[DesiredRecord], since: float) -> float:
        """Wait until records closed at the time `since` are withdrawn. Return the deadline used."""
        silence = 0.0 if self.reconciler.thread.stopped else CLOSE_TIMEOUT
        return self.desired.await_withdrawal(records, since, silence, limit=CLOSE_EXTENSION)

    def open_ownership(self, owner: str, probation: float) -> Ownership:
        with self.desired.changed:
            self._start(None)
            ownership = self._ownerships.setdefault(
                owner, Ownership(owner, probation, self.desired, self.settings)
            )
        self._wake()
        return ownership

    def end_probation(self, ownership: Ownership) -> None:
        ownership.end_probation()
        self._wake()

    def close_ownership(self, ownership: Ownership, *, deregister: bool) -> list[DesiredRecord]:
        """Hand over what is to stay, and return the records that remain to be withdrawn."""
        with self.desired.changed:
            if ownership.closed:
                return []
            del self._ownerships[ownership.owner]
            if ownership.close(deregister=deregister):
                self._heartbeat.abandon_session()  # closing it would delete what was handed over
            return self.desired.owned_by(ownership.owner)

    def close(self, *, deregister: bool) -> list[DesiredRecord]:
        """Begin to withdraw or hand over everything, and to end the session.

        Return the records for `await_withdrawal`.
        """
        with self.desired.changed:
            self._closed = True
            for ownership in list(self._ownerships.values()):
                self.close_ownership(ownership, deregister=deregister)
            records = self.desired.all()
            self.desired.close(records)
        self._heartbeat.thread.stop()  # at once, because that removes all records on the session
        return records

    def _start(self, ownership: Ownership | None) -> Unavailable | None:
        """Start the session and the reconciler's thread. Return the error if that must wait."""
        if self._closed:
            raise client_closed()
        if ownership and ownership.closed:
            raise Closed("the registrar is closed: make a new one")
        self._heartbeat.require_session()
        return self._scheduler.launch(self.reconciler.thread)

    def _wake(self) -> None:
        self.reconciler.thread.wake()


def withdraw(records: Mapping[RegistrationManager, Collection[DesiredRecord]]) -> None:
    """Withdraw the records. All close before any wait, so a frozen registry delays no other."""
    started = now()
    for manager, own in records.items():
        manager.desired.close(own)
    for manager, own in records.items():
        manager.await_withdrawal(own, started)
