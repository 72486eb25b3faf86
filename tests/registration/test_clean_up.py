"""Taking copies off an agent that was left. The agent is a fake, to fix the order of events."""

from unittest.mock import MagicMock, Mock

import pytest

from discovery import Unavailable
from discovery._config import Settings
from discovery._registration.agents import AgentPublisher

KEY = ("web", "a")


class AgentThatWasLeft:
    """Its copy of a record is a number, which the record with that number owns."""

    write_batch = 1

    def __init__(self):
        self.copies, self.timers = {}, []
        self.before_answering = []
        failover = MagicMock()
        failover.direct.return_value.__enter__.return_value.connection = self
        desired = Mock(take_other_copies=lambda *_: {"there"}, get=lambda key: None)
        scheduler = Mock(after=lambda delay, task: self.timers.append(task))
        pool = Mock(submit=lambda task: task())
        self._publisher = AgentPublisher(
            desired, failover, Settings(url=None, options={}), scheduler, pool
        )

    def leave_copy(self, number):
        self.copies[KEY] = number
        record = Mock(key=KEY, owns=lambda listing: listing == number)
        self._publisher._confirm(Mock(), Mock(), [Mock(record=record, wanted=None)])

    def listings(self, keys):
        listed = dict(self.copies)
        if self.before_answering:
            self.before_answering.pop()()
        return listed

    def withdraw_many(self, listings):
        self.copies = {key: copy for key, copy in self.copies.items() if listings.get(key) != copy}


@pytest.mark.parametrize(("again", "fails"), [(True, False), (False, True), (True, True)])
def test_a_clean_up_forgets_no_copy(again, fails):
    agent = AgentThatWasLeft()

    def meanwhile():
        if again:
            agent.leave_copy(2)
        if fails:
            raise Unavailable("no answer")

    agent.before_answering.append(meanwhile)
    agent.leave_copy(1)
    assert agent.copies
    for timer in list(agent.timers):
        timer()
    assert agent.copies == {}
