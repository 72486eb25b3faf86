"""One cluster with its writer, watchers and registrar, and the faults that befall them."""

import collections
import contextlib
import random
import threading
import time

import grpc
from etcd3 import etcdrpc

from discovery import Client, Instance
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.proxies import meddler_for
from tests.support.waiting import eventually, reaches, repeating

from .history import History, Judge, contents, state

TTL = 2.0
REFUSAL = (AssertionError, StopIteration, grpc.RpcError)  # how an operator's call fails
WEIGHTS = {"kill": 3, "freeze": 3, "cut": 3, "mute": 3, "compact": 3, "expire": 3, "leader": 2}


class Campaign:
    def __init__(self, kind, seed):
        self.faults = collections.Counter()
        self.judges = []
        self._kind, self._seed, self._random = kind, seed, random.Random(seed)
        self._history, self._number, self._writing = History(), 0, threading.RLock()

    def run(self, count, only=None):
        """Raises AssertionError, which names the seed, at the first fault that breaks a promise."""
        weights = {**WEIGHTS, "restore": 1}
        if self._kind == "consul":
            del weights["compact"]  # it keeps no history
        with contextlib.ExitStack() as stack:
            self._set_up(stack.enter_context, limit=60 + 30 * count)
            for step in range(count):
                (fault,) = self._random.choices(list(weights), list(weights.values()))
                fault = only or fault
                self.faults[fault] += 1
                try:
                    try:
                        getattr(self, f"_{fault}")()
                        self._converge()
                    finally:
                        complaints = [text for judge in self.judges for text in judge.complaints]
                        assert not complaints, complaints[:3]
                except AssertionError as error:
                    where = f"{self._kind}, seed {self._seed}, fault {step + 1} ({fault})"
                    raise AssertionError(f"{where}: {error}") from error

    def _set_up(self, keep, limit):
        autopilot = {"cleanup_dead_servers": False}
        cluster = keep(Etcd(3) if self._kind == "etcd" else Consul(3, autopilot=autopilot))
        self._cluster, self._meddler = cluster, keep(meddler_for(cluster))
        self._cables = [keep(Cable(self._kind, server)) for server in cluster.servers]
        cabled = f"{self._kind}://" + ",".join(cable.address for cable in self._cables)
        self._backed_up = self._write_until_answered()
        cluster.back_up()
        urls = {"direct": cluster.url, "cabled": cabled, "meddled": self._meddler.url}
        clients = {
            name: keep(Client(url, ttl=TTL, audit_interval=20)) for name, url in urls.items()
        }
        for name, client in clients.items():
            self.judges.append(Judge(name, client.watch_prefix("k/"), self._history, TTL))
        self._owner, self._service = clients["cabled"], clients["direct"].watch_service("web")
        registrar = self._owner.registrar("chaos")
        for id in "abc":
            registrar.register(Instance("web", "127.0.0.1", 80, id=id))
        self._converge()
        keep(repeating(lambda n: self._write(), pause=0.1, limit=limit))
        keep(repeating(lambda n: [judge.sample() for judge in self.judges], 0.02, limit))

    def _write(self):
        with self._writing:
            self._number += 1
            self._history.sending(self._number)
            try:
                self._cluster.transact(state(self._number))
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

    def _hold(self):
        time.sleep(self._random.choice([0.05, 0.2, 0.5, 0.5, 1, 1.3 * TTL]))

    def _some(self, things):
        return self._random.sample(things, self._random.choice([1, 1, 1, 2, 3]))

    def _kill(self):
        for server in self._some(self._cluster.servers):
            server.kill()
        self._hold()

    def _freeze(self):
        for server in (frozen := self._some(self._cluster.servers)):
            server.freeze()
        self._hold()
        for server in frozen:
            server.thaw()

    def _cut(self):
        for cable in self._some(self._cables):
            self._random.choice([cable.cut, cable.swallow])()
        self._hold()
        self._mend()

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

    def _expire(self):
        session = eventually(lambda: self._owner.session.status.id)
        with contextlib.suppress(*REFUSAL):  # an earlier fault may have seen to it
            self._cluster.expire_session(session)
        self._hold()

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

    def _restore(self):
        with self._writing:
            self._history.sending(self._backed_up)
            self._cluster.restore()
            self._history.settled(answered=True)
            self._converge(self._backed_up)
