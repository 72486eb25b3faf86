"""The watch loop and the freshness checker against a model, on a clock that only the test moves.

There are no threads: the loop runs in a greenlet, which gives way whenever its stream would block.
"""

import contextlib
import math
import uuid
from unittest import mock

import greenlet
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from discovery import State
from discovery._connection import Failover, load_backend
from discovery._threads import backoff
from discovery._watch import Store, freshness, loop, recovery
from discovery.backend import Batch, Entry, Prefix, Stream
from discovery_backends.memory.backend import MemoryConnection
from tests.support.clock import time_from

TTL, AUDIT_INTERVAL, TICK = 8.0, 30.0, 0.25
WRITES = st.dictionaries(st.sampled_from(["k/a", "k/b", "k/c", "other"]), st.booleans(), min_size=1)


class SteppedStream(Stream):
    def __init__(self, world, revision):
        self.world, self.revision, self.outages = world, revision, world.store.outages
        self.closed = False

    def __iter__(self):
        world = self.world
        while not self.closed and world.store.available and world.store.outages == self.outages:
            for revision, edits in [] if world.muted else world.store.since(self.revision):
                self.revision = revision
                rows = [(key, edit.after) for key, edit in edits.items() if key.startswith("k/")]
                if rows and world.drop_next:
                    world.drop_next, world.damaged_at = False, world.time
                elif rows:
                    yield Batch(
                        revision, [Entry(k, row and row.value, revision) for k, row in rows]
                    )
            greenlet.getcurrent().parent.switch()

    def close(self):
        self.closed = True


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.time, self.written, self.damaged_at = 0.0, 0, -math.inf
        self.muted = self.drop_next = False
        self.truth = [(0.0, {})]  # since when, what
        self.copy = {}
        self.patches = contextlib.ExitStack()
        self.patches.enter_context(time_from(lambda: self.time))
        for target, name, value in [
            (backoff, "_random", mock.Mock(random=lambda: 0.0)),
            (MemoryConnection, "follow", lambda _, target, revision: SteppedStream(self, revision)),
        ]:
            self.patches.enter_context(mock.patch.object(target, name, value))
        options = {"ttl": TTL, "audit_interval": AUDIT_INTERVAL}
        backend = load_backend(f"memory://{uuid.uuid4().hex}", options)
        self.store = backend.store
        self.held = Store(Prefix("k/"), backend.settings, mock.Mock(), mock.Mock())
        self.held.listeners.add(self, self.replay)
        failover = Failover(backend)
        self.checker = freshness.FreshnessChecker(backend.settings.period, failover, mock.Mock())
        source = recovery.RegistrySource(
            Prefix("k/"), self.held, backend.settings, failover, self.checker
        )
        self.loop = loop.WatchLoop("watch", source, self.held, backoff.Backoff(TTL))
        self.attempt, self.retry_at = None, 0.0

    def replay(self, change):
        merged = {**self.copy, **change.added, **change.updated}
        self.copy = {key: value for key, value in merged.items() if key not in change.removed}

    def note_truth(self):
        rows = self.store.rows.items()
        self.truth.append(
            (self.time, {key: row.value for key, row in rows if key.startswith("k/")})
        )

    def tick(self):
        self.time += TICK
        heartbeat = self.store.available and self.time % (TTL / 4) == 0
        if not self.attempt and (self.time >= self.retry_at or heartbeat):
            self.attempt = greenlet.greenlet(self.loop._step)
        if self.attempt is not None and not self.attempt.dead:
            delay = self.attempt.switch()
            self.retry_at = self.time + delay if self.attempt.dead else math.inf
        self.checker._step()
        self.keeps_the_promise()

    @rule(seconds=st.sampled_from([TICK, 1, 3, TTL + 1]))
    def wait(self, seconds):
        for _ in range(int(seconds / TICK)):
            self.tick()

    @rule(keys=WRITES)
    def write(self, keys):
        self.written += 1
        self.store.commit({key: b"%d" % self.written if put else None for key, put in keys.items()})
        self.note_truth()

    @rule(what=st.sampled_from(["stop", "start", "start", "compact", "wipe"]))
    def operate(self, what):
        getattr(self.store, what)()
        self.note_truth()

    @rule(muted=st.booleans())
    def mute(self, muted):
        self.muted = muted

    @rule()
    def lose_an_event(self):
        self.drop_next = True

    @invariant()
    def keeps_the_promise(self):
        assert self.copy == dict(self.held.snapshot or {})
        if self.held.status().state is State.LIVE and self.time - self.damaged_at > AUDIT_INTERVAL:
            ends = [since for since, _ in self.truth[1:]] + [math.inf]
            recent = zip(ends, self.truth, strict=True)
            assert self.copy in [held for end, (_, held) in recent if end >= self.time - TTL]

    def teardown(self):
        with self.patches:
            self.store.start()
            self.drop_next = False
            self.wait(TTL if self.damaged_at == -math.inf else AUDIT_INTERVAL)
            assert self.held.status().state is State.LIVE
            assert self.copy == self.truth[-1][1]
            self.loop.stop()
            self.tick()


TestWorld = World.TestCase
TestWorld.settings = settings(max_examples=150, stateful_step_count=30)
