"""A cluster with its writer, watchers, relays, registrar and locks, and their faults."""

import collections
import contextlib
import functools
import random
import re
import threading
import time

import psutil
from etcd3 import etcdrpc

from discovery import Client, Instance, State
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from testbed.host import Host
from testbed.meddlers import meddler_for
from tests.support.shortages import no_descriptors, no_threads
from tests.support.waiting import eventually, reaches, repeating

from .contenders import Contenders
from .fences import Fences
from .forker import Forker
from .history import REFUSAL, History, Judge, contents, state
from .union import Union
from .views import ConfigView

TTL = 2.0

# Up to three of these are laid over each other, and then lifted.
TIMED = {"kill": 3, "freeze": 3, "cut": 3, "expire": 3, "descriptors": 2}
TIMED |= {"relay_kill": 2, "relay_freeze": 2, "other_registry": 2}
# These need the whole cluster, and last until the clients have recovered from them.
SOLO = {"mute": 3, "compact": 3, "leader": 2, "restore": 1, "holder": 1}
SOLO |= {"rename": 2, "parent_delete": 2, "fork": 2, "evict": 2}
# Each of these lies under a third of all other faults, and under the recovery from them.
CONDITIONS = ("slow", "threads")


class Campaign:
    def __init__(self, kind, seed):
        self.faults = collections.Counter()
        self.judges = []
        self.contenders = Contenders()
        self.fences = None
        self.quiet_spells = 0
        self._kind, self._seed, self._random = kind, seed, random.Random(seed)
        self._history, self._number, self._writing = History(), 0, threading.RLock()

    def run(self, count, only=()):
        """Raises AssertionError, which names the seed, at the first fault that breaks a promise."""
        with contextlib.ExitStack() as stack:
            self._set_up(stack.enter_context, limit=60 + 30 * count)
            while self.faults.total() < count:
                faults = list(only) or self._draw()
                self.faults.update(faults)
                try:
                    try:
                        self._inflict(faults)
                        if self.faults.total() >= count or self._random.random() < 0.25:
                            self._rest()
                    finally:
                        complaints = [text for judge in self.judges for text in judge.complaints]
                        complaints += self.contenders.complaints()
                        assert not complaints, _one_of_each_kind(complaints)
                except AssertionError as error:
                    where = f"{self._kind}, seed {self._seed}, fault {self.faults.total()} {faults}"
                    raise AssertionError(f"{where}: {error}") from error

    def _weights(self):
        weights = {**TIMED, **SOLO}
        if self._kind == "consul":
            del weights["compact"]  # it keeps no history
        return weights

    def _draw(self):
        weights = self._weights()
        drawn = self._random.choices(list(weights), list(weights.values()), k=3)
        timed = [each for each in dict.fromkeys(drawn) if each in TIMED]
        timed.sort(key="descriptors".__eq__)  # the other faults need some, so it comes last
        conditions = [each for each in CONDITIONS if self._random.random() < 1 / 3]
        if drawn[0] in ("rename", "parent_delete"):  # they open watches, which need threads
            conditions = [each for each in conditions if each != "threads"]
        return conditions + (timed if drawn[0] in TIMED else drawn[:1])

    def _inflict(self, faults):
        with contextlib.ExitStack() as conditions:
            with contextlib.ExitStack() as timed:
                self.contenders.clinging = any(fault in TIMED for fault in faults)
                for fault in faults:
                    begin = getattr(self, f"_{fault}")
                    if fault in SOLO:
                        begin()
                    elif fault in TIMED:
                        timed.enter_context(begin())
                        time.sleep(self._random.choice([0.05, 0.2, 0.5, 0.5, 1, 1.3 * TTL]))
                    else:
                        conditions.enter_context(begin())
            self._converge()
            self.contenders.clinging = False
        if self.fences:
            self.fences.check()

    def _rest(self):
        """After a quiet `ttl` on a healthy registry, nothing is STALE, and the relays are back."""
        self.quiet_spells += 1
        time.sleep(TTL)
        subjects = [self._service, self._owner.session, *(each.watcher for each in self.judges)]
        for _ in range(50):
            stale = [s for each in subjects if (s := each.status).state is not State.LIVE]
            assert not stale, f"after a quiet ttl: {stale}"
            time.sleep(0.02)
        sharing = [each.watcher for each in self.judges[3:6]]
        eventually(lambda: all(watcher.status.shared for watcher in sharing))

    def _start_cluster(self, keep):
        """Return the URL that leads through the cables."""
        autopilot = {"cleanup_dead_servers": False}
        cluster = keep(Etcd(3) if self._kind == "etcd" else Consul(3, autopilot=autopilot))
        self._cluster, self._meddler = cluster, keep(meddler_for(cluster))
        self._cables = [keep(Cable(self._kind, server)) for server in cluster.servers]
        return f"{self._kind}://" + ",".join(cable.address for cable in self._cables)

    def _watch(self, client):
        return client.watch_prefix("k/")

    def _list_the_service(self):
        registrar = self._owner.registrar("chaos")
        for id in "abc":
            registrar.register(Instance("web", "127.0.0.1", 80, id=id))

    def _use_keys(self, keep, limit):
        """Follow the writer's keys as a configuration too, and make fenced writes."""
        self.fences = fences = Fences(self._cluster)
        for name in ("cabled", "meddled", "shared"):
            view = ConfigView(self._clients[name])
            self.judges.append(Judge(f"configuration, {name}", view, self._history, TTL))
        for client in (self._clients["direct"], self._clients["cabled"]):
            keep(repeating(lambda n, client=client: fences.write(client), 0.01, limit))

    def _set_up(self, keep, limit):
        cabled = self._start_cluster(keep)
        self._host, self._union = keep(Host()), Union(self._cluster)
        self._backed_up = self._write_until_answered()
        self._cluster.back_up()
        urls = {"direct": self._cluster.url, "cabled": cabled, "meddled": self._meddler.url}
        clients = {
            name: keep(Client(url, ttl=TTL, audit_interval=20)) for name, url in urls.items()
        }
        for name, url in {
            "shared": cabled,
            "also shared": cabled,
            "relayed": self._meddler.url,
        }.items():
            clients[name] = keep(Client(url, ttl=TTL, audit_interval=20, share=self._host.folder))
        for name, client in clients.items():
            self.judges.append(Judge(name, self._watch(client), self._history, TTL))
        for name, view in self._union.views(keep, cabled, ttl=TTL, audit_interval=20).items():
            self.judges.append(Judge(name, view, self._history, TTL))
        self._clients = clients
        self._use_keys(keep, limit)
        self._owner, self._service = clients["cabled"], clients["direct"].watch_service("web")
        self._forker = Forker(keep, cabled, TTL)
        self._list_the_service()
        self._converge()
        for name in ("direct", "cabled", "shared"):  # whose locks are direct, through the cables
            contend = functools.partial(self.contenders.contend, name, clients[name].lock("lock"))
            keep(repeating(lambda n, contend=contend: contend(), 0.01, limit))
        keep(contextlib.ExitStack()).callback(setattr, self.contenders, "clinging", False)
        keep(repeating(lambda n: self._write(), pause=0.1, limit=limit))
        keep(repeating(lambda n: [judge.sample() for judge in self.judges], 0.02, limit))

    def _write(self):
        with self._writing:
            self._number += 1
            self._history.sending(self._number)
            try:
                self._cluster.transact(state(self._number))
                self._union.write(self._number)
            except REFUSAL:
                self._history.settled(answered=False)
                return None
            self._history.settled(answered=True)
            return self._number

    def _write_until_answered(self):
        return eventually(lambda: self._write() or time.sleep(0.1))

    def _converge(self, number=None):
        self._cluster.start()
        with self._writing:  # no later write may cover up what was missed
            number = number or self._write_until_answered()
            for judge in self.judges:
                reaches(judge.watcher, contents(number), within=15)
            reaches(self._service, set("abc"), within=20)

    def _some(self, things):
        return self._random.sample(things, min(len(things), self._random.choice([1, 1, 1, 2, 3])))

    @contextlib.contextmanager
    def _kill(self):
        for server in self._some(self._cluster.servers):
            server.kill()
        yield

    @contextlib.contextmanager
    def _freeze(self):
        chosen = self._some(self._cluster.servers)
        for server in chosen:
            if server.running:
                server.freeze()
        yield
        for server in chosen:
            if server.frozen:
                if self._kind == "etcd":  # a leader that thaws can revoke leases that are renewed
                    self.contenders.excuse(TTL)
                server.thaw()

    @contextlib.contextmanager
    def _relay_kill(self):
        self._host.kill()
        yield

    @contextlib.contextmanager
    def _relay_freeze(self):
        relays = self._host.relays
        for relay in relays:
            relay.suspend()
        yield
        for relay in relays:
            with contextlib.suppress(psutil.NoSuchProcess):  # a later fault may have killed it
                relay.resume()

    @contextlib.contextmanager
    def _cut(self):
        for cable in self._some(self._cables):
            self._random.choice([cable.cut, cable.swallow])()
        yield
        self._mend()

    @contextlib.contextmanager
    def _slow(self):
        for cable in self._cables:
            cable.slow(self._random.choice([0.01, 0.04, 0.1]), self._random.choice([None, 100_000]))
        yield
        for cable in self._cables:
            cable.slow()

    def _other_registry(self):
        return self._union.outage()

    def _threads(self):
        return no_threads()

    @contextlib.contextmanager
    def _descriptors(self):
        """The cables' connections are dropped too, so that the clients need new ones."""
        with no_descriptors():
            for cable in self._some(self._cables):
                cable.drop_connections()
            yield

    def _mend(self):
        for cable in self._cables:
            cable.mend()

    def _mute(self):
        """It stays mute until the watcher has repaired itself."""
        self._meddler.muted = True
        self._converge()
        self._meddler.muted = False
        if self._kind == "consul":  # or the swallowed reply would be the next fault's to find
            self._meddler.drop_connections()

    def _compact(self):
        for cable in self._cables:
            cable.cut()
        with self._writing:
            number = [self._write_until_answered() for _ in range(3)][-1]
            self._cluster.compact()
            self._mend()
            self._converge(number)

    @contextlib.contextmanager
    def _expire(self):
        has_quorum = sum(server.running for server in self._cluster.servers) > 1
        if has_quorum and (session := self._owner.session.status.id):
            with contextlib.suppress(*REFUSAL):  # an earlier fault may have seen to it
                self._cluster.expire_session(session)
        yield

    def _rename(self):
        """An instance registers again under another name, which moves no index of the old one."""
        cluster, watchers = self._cluster, self._watchers("watch_service", "old")
        for id in "ab":
            eventually(lambda id=id: _answered(cluster.add_instance, "old", id))
        self._replace(
            watchers, set("ab"), {"b"}, lambda: cluster.rename_instance("old", "new", "a")
        )

    def _parent_delete(self):
        """The last change under the prefix is a delete, and then all above it is deleted."""
        cluster, watchers = self._cluster, self._watchers("watch_prefix", "parent/child/")
        for values in ({"parent/child/a": b"", "parent/child/b": b""}, {"parent/child/b": None}):
            eventually(lambda values=values: _answered(cluster.transact, values))
        self._replace(watchers, {"parent/child/a": b""}, {}, lambda: cluster.delete_tree("parent/"))

    def _watchers(self, method, name):
        return {label: getattr(each, method)(name) for label, each in self._clients.items()}

    def _replace(self, watchers, before, after, change):
        """With nothing else written, none may be LIVE with `before` a `ttl` after the change."""
        with self._writing, contextlib.ExitStack() as stack:
            for watcher in watchers.values():
                reaches(stack.enter_context(watcher), before)
            old = {label: watcher.snapshot() for label, watcher in watchers.items()}
            time.sleep(self._random.choice([0, TTL / 2]))
            eventually(lambda: _answered(change))
            time.sleep(TTL)
            for label, watcher in watchers.items():
                is_live = watcher.status.state is State.LIVE
                assert not (is_live and watcher.snapshot() is old[label]), (
                    f"{label}: LIVE with {before}"
                )
                reaches(watcher, after)

    def _fork(self):
        """A child that only listens has the next write, or has been told STALE, within `ttl`."""
        with self._writing, self._forker.child() as heard:
            number = self._write_until_answered()
            time.sleep(TTL)
            assert heard() == (number, "live") or heard()[1] == "stale", f"the child: {heard()}"
            eventually(lambda: heard() == (number, "live"))

    def _leader(self):
        leader, heir = self._cluster.leader(), self._random.choice(self._cluster.followers())
        if self._kind == "consul":  # this version has no way to hand over
            leader.kill()
            self._cluster.leader()
        else:
            request = etcdrpc.MoveLeaderRequest(
                targetID=self._cluster.member_status(heir).header.member_id
            )
            self._cluster.call("Maintenance", "MoveLeader", request, leader)

    def _holder(self):
        """A lock's holder gets its answers late, and is cut off just after one."""
        contenders = self.contenders
        contenders.pinned = "cabled"
        try:
            claim = eventually(lambda: contenders.holder("cabled"), 60).claim
            for cable in self._cables:
                cable.slow(replies=0.28 * TTL)
            for _ in range(2):  # the first renewal may have begun before
                last = claim.tenure.renewed_at
                eventually(lambda last=last: claim.tenure.renewed_at > last or not claim.token)
            for cable in self._cables:
                cable.swallow()
                cable.slow()
            time.sleep(1.5 * TTL)
        finally:
            contenders.pinned = None
        self._mend()

    def _evict(self):
        """The fenced writers' lock is deleted. Its holder goes on until a write is refused."""
        fences = self.fences
        fences.clinging, refusals = True, fences.refusals
        try:
            while fences.refusals == refusals:
                writes = fences.writes
                eventually(lambda writes=writes: fences.writes > writes + 1, 60)
                eventually(lambda: _answered(fences.evict))
                time.sleep(TTL / 2)
        finally:
            fences.clinging = False

    def _restore(self):
        with self._writing, self.contenders.starting_over(), self.fences.starting_over():
            self._history.sending(self._backed_up)
            self._cluster.restore()
            self._union.write(self._backed_up, in_cluster=False)
            self._history.settled(answered=True)
            self._converge(self._backed_up)


def _one_of_each_kind(complaints):
    """As text, which pytest does not shorten."""
    return "; ".join({re.sub(r"[\d.]+", "", text): text for text in complaints}.values())


def _answered(call, *arguments):
    try:
        call(*arguments)
    except REFUSAL:
        time.sleep(0.1)
        return False
    return True
