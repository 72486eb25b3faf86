"""Records that are handled a moment later stay in order."""

import logging

from discovery._threads import start_thread
from tests.support.commands import python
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


def test_a_filter_from_before_the_import_sees_each_record_once():
    """Django sets up logging first. A filter against repeats would drop what it saw twice."""
    program = """
        import logging
        log, seen = logging.getLogger("discovery"), []
        log.addFilter(lambda record: not seen.append(record.msg))
        from discovery._threads import await_log, now, start_thread
        start_thread("scheduler", lambda: log.warning("once")).join()
        await_log(now() + 30)
        assert seen == ["once"], seen
    """
    python(program)
