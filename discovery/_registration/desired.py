"""All that a client wants registered, and what the registry last said about it."""

import logging
import time
from collections.abc import Callable, Collection, MutableMapping

from .._config import Endpoint
from .._formats import Drain, Key, Record
from .._model import AccessDenied, ConfigError, DiscoveryError, Instance, RegistrationState
from .._threads import CallbackPool, Condition, Scheduler, now
from ..backend import Listing
from .check import Check
from .check_runner import CheckRunner
from .record import Confirmation, DesiredRecord, Stage, outranking

log = logging.getLogger("discovery")


class DesiredState:
    """Holds a client's records, and calls `on_change` when one needs reconciling.

    The condition `changed` guards the records. It is re-entrant, so a caller may hold it to make
    several calls atomic. It is never held during a request.
    """

    def __init__(
        self, on_change: Callable[[], None], scheduler: Scheduler, pool: CallbackPool
    ) -> None:
        self.changed = Condition()
        self._records: dict[Key, DesiredRecord] = {}
        self._on_change = on_change
        self._scheduler = scheduler
        self._pool = pool
        self._answered_at = 0.0

    def get(self, key: Key) -> DesiredRecord | None:
        return self._records.get(key)

    def all(self) -> list[DesiredRecord]:
        return list(self._records.values())

    def owned_by(self, owner: str) -> list[DesiredRecord]:
        return [record for record in self.all() if record.owner == owner]

    # What is wanted

    def declare(
        self, wanted: Record, check: Check | None, drains: MutableMapping[str, Drain] | None
    ) -> DesiredRecord:
        """Add a record for the instance, or update the record that it already has."""
        with self.changed:
            record = self._records.get(wanted.key)
            if record is None or record.instance is None:
                record = DesiredRecord(
                    wanted.key, wanted.incarnation, wanted.owner, wanted.instance, Stage.DECLARED
                )
                self._set_check(record, check, healthy=None)
                self._add(record)
            elif record.owner != wanted.owner:
                holder = f"the registrar {record.owner!r}" if record.owner else "Client.register"
                raise ConfigError(f"{record} is already registered through {holder}")
            else:
                is_declared = record.stage is Stage.DECLARED
                self._set_check(record, check, healthy=record.healthy if is_declared else None)
                record.instance, record.stage = wanted.instance, Stage.DECLARED
                self.mark_dirty(record)
            if drains is not None:
                record.shared_drains = drains
            return record

    def amend(self, record: DesiredRecord, change: Callable[[Instance], Instance]) -> None:
        with self.changed:
            if record.instance is None:
                raise record.closed_error()
            record.instance = change(record.instance)
            self.mark_dirty(record)

    def inherit(self, found: Record, incarnation: int, endpoint: Endpoint) -> None:
        """Take over a record that the owner's previous process left, and keep it alive."""
        with self.changed:
            record = self._records.get(found.key)
            if record is None:
                record = DesiredRecord(
                    found.key, incarnation, found.owner, found.instance, Stage.ON_PROBATION
                )
                self._add(record)
            if record.owner == found.owner and not record.inherited:
                record.inherited, record.drain = True, found.drain
                self.note_write(record, endpoint, found)
                self.mark_dirty(record)

    def want_absent(self, key: Key, incarnation: int, owner: str) -> None:
        """Have an owner's record withdrawn, although this process has never declared it."""
        with self.changed:
            if key not in self._records:
                self._add(DesiredRecord(key, incarnation, owner, None, Stage.CLOSED))

    def close(self, records: Collection[DesiredRecord]) -> None:
        """Mark the records for withdrawal. Each is forgotten once it is known to be gone."""
        with self.changed:
            for record in records:
                if record.instance is not None:
                    self._end(record, Stage.CLOSED)
                    self.mark_dirty(record)

    def release(self, records: Collection[DesiredRecord]) -> None:
        """Forget the records without withdrawing them, so the next process can inherit them."""
        with self.changed:
            for record in records:
                self._end(record, Stage.HANDED_OVER)
                del self._records[record.key]
            self.changed.notify_all()

    def await_withdrawal(
        self, records: Collection[DesiredRecord], started: float, silence: float, limit: float
    ) -> float:
        """Wait until the records are gone, or the registry has been silent for `silence` seconds.

        The registry's answers prolong the wait by at most `limit`. Return the final deadline.
        """
        with self.changed:
            while True:
                deadline = max(started, min(self._answered_at, started + limit)) + silence
                waiting = any(
                    self._records.get(record.key) is record
                    and not isinstance(record.error, AccessDenied)
                    for record in records
                )
                if not waiting or now() >= deadline:
                    return deadline
                self.changed.wait(deadline - now())

    # What the reconciler has done about it

    def mark_dirty(self, record: DesiredRecord) -> None:
        with self.changed:
            record.dirty = True
            self.changed.notify_all()
        self._on_change()

    def take(self, *, everything: bool) -> list[DesiredRecord]:
        """Return all records, or only the dirty ones, for a round, and mark them as clean."""
        with self.changed:
            records = [each for each in self._records.values() if everything or each.dirty]
            for record in records:
                record.dirty = False
            return records

    def note_answer(self) -> None:
        self._answered_at = now()

    def note_write(self, record: DesiredRecord, endpoint: Endpoint, written: Record) -> None:
        with self.changed:
            record.written_to |= {endpoint}
            record.written = written

    def note_listing(self, record: DesiredRecord, listing: Listing | None) -> None:
        """Take in what the registry has under a record's key, such as an operator's drain.

        If the first listing shows that the clock has stepped back, the incarnation is raised.
        For records that have an owner, `Ownership` does that instead.
        """
        found = listing.record if listing else None
        before = record.drain
        with self.changed:
            if not record.was_listed and record.owner is None and not record.written_to:
                record.incarnation = outranking(record.incarnation, [found], time.time_ns())
            record.was_listed = True
            record.note_drain(listing)
        if record.drain != before:
            log.warning("%s is %s", record, record.drain or "no longer drained")

    def renumber(self, owner: str, incarnation: int) -> None:
        with self.changed:
            for record in self.owned_by(owner):
                record.incarnation = max(record.incarnation, incarnation)
                self.mark_dirty(record)

    def take_other_copies(self, record: DesiredRecord, here: Endpoint) -> frozenset[Endpoint]:
        """Return and forget the endpoints beside `here` that may hold a copy."""
        with self.changed:
            others = record.written_to - {here}
            record.written_to -= others
            return others

    def confirm(
        self, record: DesiredRecord, held: Record | None, at: float, *, superseded: bool
    ) -> None:
        """Note that at the time `at` the registry matched `held`, the record that was wanted then.

        A `held` of None means that the record was to be absent.
        """
        state = RegistrationState.SUPERSEDED if superseded else RegistrationState.VISIBLE
        with self.changed:
            before, after = record.confirmed, Confirmation(held, state, at) if held else None
            news = record.error or (before and before[:2]) != (after and after[:2])
            record.confirmed, record.error = after, None
            if held is None:
                record.written = None
            if held is None and record.instance is None and self.get(record.key) is record:
                del self._records[record.key]
            self.changed.notify_all()
        if news:
            log.info("%s is %s", record, state.value if held else "withdrawn")

    def confirm_failing(self, record: DesiredRecord) -> None:
        """Note that the registry shows the record as failing. It must still be withdrawn later."""
        with self.changed:
            record.confirmed = record.error = None
            self.changed.notify_all()

    def fail(
        self, records: Collection[DesiredRecord], error: DiscoveryError, *, hidden: bool
    ) -> None:
        """Note an error. `hidden` says that other clients are known not to see these records."""
        with self.changed:
            news = [record for record in records if record.error is None]
            for record in records:
                record.error, record.dirty = error, True
                if hidden:
                    record.confirmed = None
            self.changed.notify_all()
        if news:
            more = f" and {len(news) - 1} more" if len(news) > 1 else ""
            log.warning("registering %s%s: %s", news[0], more, error)

    def _add(self, record: DesiredRecord) -> None:
        # A closed record with this key may not be withdrawn yet. The new one must own that copy.
        if closed := self._records.get(record.key):
            record.written_to, record.written = closed.written_to, closed.written
            ownerless = closed.owner is None and record.owner is None
            record.incarnation = (
                closed.incarnation if ownerless else max(closed.incarnation, record.incarnation)
            )
        self._records[record.key] = record
        self.mark_dirty(record)

    def _end(self, record: DesiredRecord, stage: Stage) -> None:
        record.stage, record.instance, record.error = stage, None, None
        if record.check:
            record.check.stop()

    def _set_check(self, record: DesiredRecord, check: Check | None, healthy: bool | None) -> None:
        """Set the record's check. It takes over the old check's results, so health is not reset."""
        if record.check and check:
            record.check.replace(check)
        elif record.check:
            record.check.stop()
            record.check = None
        elif check:
            record.check = CheckRunner(
                check, healthy, self._scheduler, self._pool, lambda: self._on_verdict(record)
            )
            record.check.start()

    def _on_verdict(self, record: DesiredRecord) -> None:
        if (check := record.check) and not record.healthy:
            log.warning("%s is withheld, because its check fails: %s", record, check.failure)
        self.mark_dirty(record)
