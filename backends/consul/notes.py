"""The notes of a record's checks, which say who drained it and what its process knows."""

import re

from discovery.backend import Drain, Record

from .services import DescribedCheck

DRAINING = "draining"  # the notes of the check by which an instance drains itself
MAX_REASON = 1000

# The parts of a heartbeat's notes. In a record from release 0.1.0 they are empty.
_RENEWED = "Renewed by the process that registered it."
_DRAINED = " An operator has drained it."
_FAILING = " Its check fails: "

_drained_by = re.compile(r"drained by (\S+?)(?:: (.*))?", re.DOTALL).fullmatch


def heartbeat_notes(record: Record, failure: str | None) -> str:
    text = _RENEWED + _DRAINED if record.drain else _RENEWED
    return text + _FAILING + failure if failure else text


def failure_in(heartbeat: DescribedCheck) -> str | None:
    return heartbeat.notes.partition(_FAILING)[2] or None


def knows_of_a_drain(heartbeat: DescribedCheck | None) -> bool:
    return heartbeat is not None and heartbeat.notes.startswith(_RENEWED + _DRAINED)


def maintenance_reason(drain: Drain) -> str:
    return str(drain) if drain.by else drain.reason


def drain_in(
    maintenance: DescribedCheck | None, heartbeat: DescribedCheck | None, *, own: bool
) -> Drain | None:
    """Return the operator's drain that a maintenance check describes, if any.

    `own` says that the instance may have started the maintenance itself.
    """
    if maintenance is None:
        return None
    if own and maintenance.notes == DRAINING and not knows_of_a_drain(heartbeat):
        return None
    found = _drained_by(maintenance.notes)
    return Drain(found[1], found[2] or "") if found else Drain("", maintenance.notes)
