"""Records that are handled a moment later stay in order."""

import logging

from discovery._threads import start_thread
from tests.support.waiting import eventually


def test_a_later_record_does_not_overtake_one_that_waits(gate, caplog, request):
    log = logging.getLogger("discovery")

    def slow(record):
        return record.msg != "first" or gate.wait(30)

    log.addFilter(slow)
    request.addfinalizer(lambda: log.removeFilter(slow))
    for thread, text in [("scheduler", "first"), ("scheduler", "stale"), ("watch", "live")]:
        start_thread(thread, lambda text=text: log.warning(text)).join(10)
    gate.set()
    eventually(lambda: len(caplog.messages) == 3)
    assert caplog.messages == ["first", "stale", "live"]
