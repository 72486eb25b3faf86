"""Processes that register one server share its drain."""

import attrs
import pytest

from discovery import Instance
from discovery._registration.record import DesiredRecord, Stage
from discovery.backend import Drain, Listing, Record
from discovery.toolkit import register_server
from tests.support.commands import run
from tests.support.waiting import crash, reaches

ORDER, SWITCH = Drain("ana", "disk"), Drain("", "consul maint")
WEB = Instance("web", "h", 80, id="a")


@pytest.mark.parametrize(
    ("shared", "incarnation", "listed", "acknowledged", "expected"),
    [
        (SWITCH, 9, None, True, SWITCH),  # the newer process has yet to write it
        (None, 9, SWITCH, True, None),  # or to take it off
        (SWITCH, 1, None, True, SWITCH),
        (None, 1, ORDER, True, None),  # it belonged to the server before this one
        (None, 1, SWITCH, True, SWITCH),
        (None, 1, ORDER, False, ORDER),
        (ORDER, 1, None, False, None),
        (None, 5, ORDER, False, ORDER),
        (ORDER, 5, None, True, ORDER),
    ],
)
def test_only_news_changes_a_shared_drain(shared, incarnation, listed, acknowledged, expected):
    record = DesiredRecord(("web", "a"), 5, None, WEB, Stage.DECLARED, shared_drains={})
    record.drain = shared
    found = Record(WEB, incarnation, drain=listed, acknowledged=acknowledged)
    record.note_drain(Listing(found, alive=True))
    assert record.shared_drains.get("web") == expected


def test_the_next_process_takes_a_drain_that_the_last_never_confirmed(real, connect, name):
    web, drains, first = attrs.evolve(WEB, name=name), {}, connect(real, ttl=30)
    register_server(first, web, None, drains).wait_ready()
    crash(first)
    assert run("drain", name, "a", "--timeout=0.1", f"--url={real.url}").returncode == 1
    register_server(second := connect(real), web, None, drains).wait_ready()
    reaches(second.watch_service(name), {"a": attrs.evolve(web, draining=True)})
    assert list(drains) == [name]
