"""Maintenance mode, which is both how an instance drains and an operator's own switch."""

from discovery.backend import Key, Record

from .services import LocalCheck

DRAINING = "draining"


class OperatorMaintenance:
    """Remembers what operators have put into maintenance, so that only they end it.

    Consul forgets it when the service is deregistered, as it is while its check fails. So it is
    set again when the record returns, on whichever agent that is.
    """

    def __init__(self) -> None:
        self._reasons: dict[Key, str] = {}

    def note(self, record: Record, check: LocalCheck | None, *, passing: bool) -> None:
        """Take in what an agent holds: a record, and its maintenance check if it has one."""
        if check is None:
            if passing:  # otherwise it may be half registered, and its maintenance still to come
                self._reasons.pop(record.key, None)
        elif record.key in self._reasons or not (
            record.instance.draining and check.notes == DRAINING
        ):
            self._reasons[record.key] = check.notes

    def reason(self, key: Key) -> str | None:
        return self._reasons.get(key)
