"""What an operator is told about a record, including one that watchers leave out."""

from typing import Literal, NamedTuple

from .._model import Entry, Instance
from .records import Drain, Malformed, as_offered

Condition = Literal["serving", "draining", "failing", "unreadable"]


class Inspection(NamedTuple):
    service: str
    key: str
    instance: Instance | None
    """None if the record is unreadable."""
    condition: Condition
    reason: str = ""
    agent: str | None = None
    """The node that holds the record, if this library wrote it to a registry with agents."""

    @classmethod
    def of(cls, service: str, entry: Entry, drain: Drain | None = None) -> "Inspection":
        """Describe an entry, given in the form in which watchers get it."""
        key, value = entry.key, as_offered(entry.value)
        if isinstance(value, Malformed):
            return cls(service, key, None, "unreadable", value.reason)
        if value.draining:
            return cls(service, key, value, "draining", str(drain or "its own record says so"))
        return cls(service, key, value, "serving")
