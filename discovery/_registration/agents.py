"""Publishing where one agent holds each record, as on Consul."""

import contextlib
import functools
import itertools
import math
import threading
import weakref

import attrs

from .._config import Endpoint, Settings
from .._connection import Failover, Link
from .._formats import Key
from .._model import AccessDenied, DiscoveryError, Refused, SessionExpired, Unavailable, batches
from .._threads import CallbackPool, Scheduler, now
from ..backend import AgentConnection
from .desired import DesiredState
from .ownership import Ownership
from .publisher import FEW, Publisher
from .record import Action, DesiredRecord, Step


class AgentPublisher(Publisher):
    """Sends heartbeats, checks the catalog, and cleans up on agents that the client has left.

    An agent accepts records even when it reaches no server, so only the servers' catalog shows that
    other clients see them. Requests to other agents run in the pool, since those may be frozen.
    """

    shows_failing = True

    def __init__(
        self,
        desired: DesiredState,
        failover: Failover,
        settings: Settings,
        scheduler: Scheduler,
        pool: CallbackPool,
    ) -> None:
        super().__init__(desired, settings.period)
        self._failover = failover
        self._ttl = settings.ttl
        self._scheduler = scheduler
        self._pool = pool
        self._no_servers_since: float | None = None
        self._republish_at = weakref.WeakKeyDictionary[DesiredRecord, float]()
        self._leftovers: dict[Endpoint, dict[Key, DesiredRecord]] = {}
        self._cleaning = threading.Lock()

    def session_for(self, session: str | None) -> None:
        return None

    def carry_out(
        self, link: Link, steps: list[Step], session: str | None, asked: float, round_at: float
    ) -> list[Step]:
        agent = link.connection
        assert isinstance(agent, AgentConnection)
        # An agent withdraws one record at a time. The catalog can drop many at once, but not
        # without a leader, so it comes first only where the agent would take long.
        if catalog_first := sum(map(Step.needs_withdrawal, steps)) > FEW:
            self._evict_withdrawn(agent, steps)
        steps = self._withdraw(agent, steps)
        if not catalog_first:
            self._evict_withdrawn(agent, steps)
        renew = functools.partial(self._renew, link, agent)
        steps = self._in_batches(agent, steps, Step.needs_heartbeat, renew)
        seconds, report = now() - asked, functools.partial(self._report, link, agent)
        steps = self._in_batches(agent, steps, Step.needs_report, report)
        steps = self._write(link, self._within_capacity(link, steps, seconds), None, round_at)
        return self._confirm(link, agent, steps)

    # The current agent

    def _renew(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        steps = [step for step in steps if step.record.instance]  # a close need not wait for these
        records = []
        for step in steps:
            assert step.wanted
            self._desired.note_write(step.record, link.endpoint, step.wanted)
            records.append(step.wanted)
        known = agent.heartbeat_many(records)
        if lost := [step.record for step, kept in zip(steps, known, strict=True) if not kept]:
            error = SessionExpired(f"the agent at {link.endpoint} has lost it")
            self._desired.fail(lost, error, hidden=True)
        return list(itertools.compress(steps, known))

    def _report(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        for step in steps:
            assert step.failing
            self._desired.note_write(step.record, link.endpoint, step.failing.record)
        agent.report_failing([step.failing for step in steps if step.failing])
        return steps

    def _within_capacity(self, link: Link, steps: list[Step], seconds: float) -> list[Step]:
        """Hold back new records if this round's heartbeats took a third of `ttl` or more.

        Each record makes an agent slower, and one too many would make all of them expire in turn.
        """
        kept = [step for step in steps if step.needs_heartbeat() or not step.needs_write()]
        if seconds < self._ttl / 3 or len(kept) <= link.connection.write_batch:
            return steps
        error = Refused(
            f"the agent at {link.endpoint} takes {seconds:.1f} s to renew {len(kept)} records, so"
            " it is given no more. Raise ttl, or spread them over more agents."
        )
        new = [step.record for step in steps if step.needs_write() and not step.needs_heartbeat()]
        self._desired.fail(new, error, hidden=True)
        return kept

    def _evict_withdrawn(self, agent: AgentConnection, steps: list[Step]) -> None:
        """Evict withdrawn records from all catalog nodes, as one address may reach many agents."""
        written = (step.record.written for step in steps if not (step.wanted or step.failing))
        if records := [record for record in written if record]:
            with contextlib.suppress(DiscoveryError):  # they still expire
                agent.evict_many(records, everywhere=True)
                self._desired.note_answer()

    def _confirm(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        """Return the steps whose outcome other clients can see."""
        listed = [step for step in steps if step.wanted]
        done = [step for step in steps if not step.wanted]
        try:
            if listed:
                done += self._in_catalog(link, agent, listed)
                self._no_servers_since = None
        except (Unavailable, AccessDenied, Refused) as error:
            self._desired.fail([step.record for step in listed], error, hidden=False)
            if isinstance(error, Unavailable):
                self._note_no_servers(link)
        for step in done:
            self._remove_other_copies(link.endpoint, step.record)
        return done

    def _in_catalog(self, link: Link, agent: AgentConnection, steps: list[Step]) -> list[Step]:
        catalog = agent.catalog([step.record.key for step in steps])
        visible, missing, failing = [], [], []
        for step in steps:
            seen = catalog.get(step.record.key)
            standing_by = step.action is Action.STAND_BY
            expected = step.listing.record if step.listing and standing_by else step.wanted
            if seen and seen.record and expected and seen.record.incarnation > expected.incarnation:
                # Watchers show a newer process's record instead, which may be on another node.
                visible.append(attrs.evolve(step, action=Action.STAND_BY))
            elif seen is None or seen.record != expected:
                missing.append(step)
            elif not seen.alive:
                failing.append(step.record)
            else:
                self._republish_at.pop(step.record, None)
                visible.append(step)
        self._missing_from_catalog(agent, missing)
        reason = (
            f"the agent at {link.endpoint} has it, but its node is not healthy, or its heartbeat"
            " came too late"
        )
        self._desired.fail(failing, DiscoveryError(reason), hidden=True)
        # Other agents' copies go only now that this one is visible, so there is no gap.
        moved = (each.wanted for each in visible if each.record.written_to - {link.endpoint})
        if records := [record for record in moved if record]:
            with contextlib.suppress(AccessDenied, Refused):  # they still expire
                agent.evict_many(records, everywhere=False)
        return visible

    def _missing_from_catalog(self, agent: AgentConnection, steps: list[Step]) -> None:
        """Report records that the agent has and the catalog lacks, and have them published again.

        An agent mends the catalog only about once a minute, unless a record is new to it. So after
        a moment the record is taken off the agent, and the next round publishes it anew. That is
        done only once, because it may be just this client that cannot see the record.
        """
        overdue = []
        for step in steps:
            republish_at = self._republish_at.setdefault(step.record, now() + self._ttl / 8)
            if now() >= republish_at and step.action is Action.KEEP and step.listing:
                self._republish_at[step.record] = math.inf
                overdue.append((step.record.key, step.listing))
        for batch in batches(overdue, agent.write_batch):
            agent.withdraw_many(dict(batch))
        error = DiscoveryError("the agent has it, but the catalog does not yet")
        self._desired.fail([step.record for step in steps], error, hidden=True)

    def _note_no_servers(self, link: Link) -> None:
        """Leave an agent that has lost its servers for longer than an election takes."""
        self._no_servers_since = self._no_servers_since or now()
        if now() - self._no_servers_since >= self._ttl / 2:
            self._no_servers_since = None
            self._failover.move_on(link)

    # The other agents

    def scan_others(self, here: Endpoint, ownership: Ownership) -> None:
        """Scan the other agents, since the previous process may have left its records on one."""
        for endpoint in self._failover.endpoints:
            if endpoint != here:
                self._pool.submit(functools.partial(self._scan, endpoint, ownership))

    def _scan(self, endpoint: Endpoint, ownership: Ownership) -> None:
        with contextlib.suppress(DiscoveryError), self._failover.direct(endpoint) as link:
            ownership.inherit(link.connection.all_listings(), endpoint, now(), first=True)

    def _remove_other_copies(self, here: Endpoint, record: DesiredRecord) -> None:
        """Have a record's copies taken off the other agents, as soon as those answer."""
        if others := self._desired.take_other_copies(record, here):
            for endpoint in others:
                self._leftovers.setdefault(endpoint, {})[record.key] = record
            self._clean_soon()

    def _clean_soon(self) -> None:
        self._pool.submit(self._clean)

    def _clean(self) -> None:
        if self._cleaning.acquire(blocking=False):
            try:
                for endpoint in list(self._leftovers):
                    with contextlib.suppress(DiscoveryError):
                        self._clean_agent(endpoint)
            finally:
                self._cleaning.release()
        if any(list(self._leftovers.values())):
            self._scheduler.after(self._ttl / 2, self._clean_soon)

    def _clean_agent(self, endpoint: Endpoint) -> None:
        leftovers = self._leftovers[endpoint]
        # The records leave the queue first, because a key may be queued again during the requests.
        if not (records := {key: leftovers.pop(key) for key in list(leftovers)}):
            return
        try:
            self._withdraw_copies(endpoint, records)
        except Exception:
            for key, record in records.items():
                leftovers.setdefault(key, record)
            raise

    def _withdraw_copies(self, endpoint: Endpoint, records: dict[Key, DesiredRecord]) -> None:
        with self._failover.direct(endpoint) as link:
            listings = link.connection.listings(records)
            owned = [key for key, record in records.items() if record.owns(listings.get(key))]
            for keys in batches(owned, link.connection.write_batch):
                link.connection.withdraw_many(
                    {key: listings[key] for key in keys if not self._moved_back(key, endpoint)}
                )

    def _moved_back(self, key: Key, endpoint: Endpoint) -> bool:
        current = self._desired.get(key)
        return current is not None and endpoint in current.written_to
