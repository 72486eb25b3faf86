"""`Balancer`, the public class that chooses an instance for each request."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Any, Literal

from .._model import ConfigError, Instance, NoInstances, State, parse_seconds
from .._threads import KNOWN_PID, PerProcess, Process, deadline_after, now
from .._watch import Watcher
from .attempt import Attempt
from .explanation import Explanation
from .fallback import Fallback, Tier
from .plan import Plan
from .rules import Rules
from .supply import Supply
from .traffic import Traffic


class Balancer:
    """Shares requests out among a service's instances. Safe from any thread.

    From the requests that you report with `attempt`, it learns which instances are slow, hung or
    failing compared with their peers, and avoids them.

    tags, meta, where: use only instances that have all these tags, these meta entries, and for
        which the predicate is true. It is called when an instance changes, not per request.
    port: use only instances that have a port of this name.
    zone: prefer instances whose `meta["zone"]` is this. If they are few, other zones get a share.
    split: the percent of requests for the instances with each tag. The others get the rest.
    strategy: "round_robin", or "least_requests" for the fewest in flight. Both respect weights.
    slow_start: seconds over which a new instance's weight grows from a tenth to its full value.
    eject_after, eject_for: this many failures in a row eject an instance for this many seconds,
        and for longer if it keeps failing. If all instances are ejected, all are used.
    keep_last: seconds for which the last instances are still used after all have left.
    """

    def __init__(
        self,
        watcher: Watcher[Instance],
        *,
        tags: Iterable[str] = (),
        meta: Mapping[str, str] | None = None,
        where: Callable[[Instance], object] | None = None,
        zone: str | None = None,
        strategy: Literal["round_robin", "least_requests"] = "round_robin",
        slow_start: float = 0.0,
        eject_after: int = 3,
        eject_for: float = 5.0,
        port: str | None = None,
        split: Mapping[str, float] | None = None,
        keep_last: float = 0.0,
    ) -> None:
        # The supply is a private attribute, so that users do not see it on the watcher.
        if not isinstance(supply := getattr(watcher, "_supply", None), Supply):
            raise ConfigError(f"a balancer needs client.watch_service(name), not {watcher!r}")
        self._supply = supply
        self._rules = Rules(
            tags=tags,
            meta=meta,
            where=where,
            port=port,
            zone=zone,
            split=split,
            strategy=strategy,
            slow_start=slow_start,
            eject_after=eject_after,
            eject_for=eject_for,
            keep_last=keep_last,
        )
        self._traffic: PerProcess[Traffic] = PerProcess(
            lambda parent: Traffic(
                supply.target,
                self._rules,
                supply.counters.get(),
                supply.stand_ins,
                lambda: supply.has_fallback and bool(self._fallback.tier().plan.rotations),
            )
        )
        self._fallback = Fallback(
            supply, lambda: Traffic(supply.target, self._rules, supply.counters.get())
        )
        supply.traffics[self._traffic] = None
        supply.remember_for(self._rules.keep_last)
        # A pid, with that process's `Latest` and traffic, so that `select` need not look them up.
        self._cached: tuple[int, Any, Any] = -1, None, None

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """Return the next instance, or the one that `key` hashes to. Raises `NoInstances` if none.

        With `max_age`, raises `StaleSnapshot` if the snapshot is older than that many seconds. A
        registry that returns from an outage may expire every record before the owners renew them.
        So for one `ttl`, the instances from before the outage are used if there is no other.
        """
        pid, latest, traffic = self._cached
        plan: Plan
        if not (
            pid == KNOWN_PID[0]
            and (plan := traffic.steady) is not None
            and plan.snapshot is latest.snapshot
            and not latest.closed
            and max_age is None
        ):
            traffic, plan = self._plan(max_age, wait_until=inf)
            self._require_instances(plan, max_age)
            if key is None and traffic.is_wary:
                return traffic.pick_warily(plan)
        if key is None:
            return plan.pick()
        return traffic.by_key(plan, key if type(key) is str else _checked(key))  # type: ignore[no-any-return]

    def candidates(
        self,
        key: str | bytes | None = None,
        *,
        max_age: float | None = None,
        timeout: float | None = None,
    ) -> Iterator[Instance]:
        """Yield what `select` would return, then every other instance once, the best first.

        A host that has not been offered yet comes before another port of a host that has. `timeout`
        limits the wait for a watch that has just started. A fallback's instances come last.
        """
        return itertools.chain(*self.tiers(key, max_age=max_age, timeout=timeout))

    def tiers(
        self,
        key: str | bytes | None = None,
        *,
        max_age: float | None = None,
        timeout: float | None = None,
    ) -> tuple[Iterator[Instance], Iterator[Instance]]:
        """Return the `candidates` in two parts: the instances in use, and a reserve.

        The reserve is for a call's last attempt. It begins with the fallback's instances that have
        not been offered yet, and is empty if there is no fallback.
        """
        deadline = inf
        if timeout is not None:
            self._supply.await_first_sync(deadline := deadline_after(timeout))
        traffic, plan = self._plan(max_age, deadline)
        if plan.outage or not plan.rotations:
            self._require_instances(plan, max_age)
        found = traffic.candidates(plan, key if key is None else _checked(key))
        if not self._supply.has_fallback:
            return found, iter(())
        other = self._other_tier(is_main := traffic is self._traffic.get(), key)
        return found, other if is_main else itertools.chain(found, other)

    def attempt(self, instance: Instance, *, retry: bool = False, timed: bool = True) -> Attempt:
        """Return an `Attempt`, usually for a `with` block, that reports how a request went.

        `retry` says that the request follows another attempt of the same call. Pass `timed=False`
        if its duration says nothing about the instance, as for a stream that may be quiet.
        """
        pid, _, traffic = self._cached
        if pid != KNOWN_PID[0]:
            traffic = self._traffic.get()
        if self._supply.has_fallback:
            traffic = self._fallback.traffic_for(instance, traffic)
        key = plan.eligible.key_of(instance) if (plan := traffic.latest) else instance.address
        return Attempt(traffic, key, instance, retry, timed)

    def may_retry(self) -> bool:
        """Take one retry from the service's budget and return True, or False if none is left.

        The budget allows one retry for every five calls, plus two retries a second.
        """
        counters = self._supply.counters.get()
        counts = counters.read()
        if not (allowed := self._supply.budget.get().take(counts["requests"] - counts["retries"])):
            counters.add("retries_refused")
        return allowed

    def update(self, **rules: Any) -> None:
        """Change any of the constructor's keyword arguments, keeping what is known of instances.

        If this raises `ConfigError`, nothing has changed.
        """
        self._rules = self._traffic.get().update(rules)
        self._fallback.traffic.get().update(rules)
        self._supply.remember_for(self._rules.keep_last)

    def explain(self) -> Explanation:
        """Report which instances are used now, and why others are not. Waits for the first sync."""
        traffic, plan = chosen = main = Tier(*self._main_plan(None))
        others = []
        if self._supply.has_fallback:
            traffic, plan = chosen = self._fallback.choose(main)
            others = self._fallback.standings(main, chosen)
        standings = (*traffic.standings(plan), *others)
        if not plan.rotations:
            return Explanation(str(self._no_instances(plan)), standings)
        source = "" if chosen is main else ", from the fallback"
        if plan.outage:
            source = ", kept after they left" if plan.outage.is_kept else ", from before an outage"
        used = f"{sum(each.used for each in standings)} of {len(standings)} instances are used"
        return Explanation(f"{self._supply.target}: {used}{source}{self._remarks()}", standings)

    @property
    def eligible(self) -> Mapping[str, Instance]:
        """The instances that the balancer may use now, by address. This waits for the first sync.

        The same object is returned until they change, so `is` tells when to prune connections.
        """
        return self._plan(None)[0].eligible

    def _plan(self, max_age: float | None, wait_until: float = -inf) -> tuple[Traffic, Plan]:
        """Return the plan in use. A new watch may wait until `wait_until` for a first instance."""
        found = self._main_plan(max_age, wait_until)
        if not self._supply.has_fallback:
            return found
        chosen = self._fallback.choose(main := Tier(*found))
        if max_age is not None:
            self._supply.require_age(max_age, of_fallback=chosen is not main)
        return chosen

    def _other_tier(self, is_main: bool, key: str | bytes | None) -> Iterator[Instance]:
        traffic, plan = self._fallback.tier() if is_main else self._main_plan(None)
        if plan.rotations:
            yield from traffic.candidates(plan, key)

    def _main_plan(self, max_age: float | None, wait_until: float = -inf) -> tuple[Traffic, Plan]:
        pid, latest, traffic = self._cached
        if pid == KNOWN_PID[0] and not latest.closed and max_age is None:
            plan = traffic.latest
            if plan and plan.snapshot is latest.snapshot and plan.expires_at == inf:
                return traffic, plan
            if latest.snapshot:
                return traffic, traffic.plan(latest.snapshot)
        # The pid is read first: under gevent, this call may end in a forked child.
        pid, latest, traffic = Process().pid, self._supply.latest(), self._traffic.get()
        snapshot = self._supply.snapshot(max_age, wait_until)
        if latest is not None:
            self._cached = pid, latest, traffic
        return traffic, traffic.plan(snapshot)

    def _require_instances(self, plan: Plan, max_age: float | None) -> None:
        oldest = inf if max_age is None else parse_seconds("max_age", max_age)
        if not plan.rotations or (plan.outage and now() - plan.outage.proven_at > oldest):
            raise self._no_instances(plan)

    def _no_instances(self, plan: Plan) -> NoInstances:
        listed = len(plan.snapshot)
        draining = sum(instance.draining for instance in plan.snapshot.values())
        if not listed:
            skipped = self._supply.status.skipped
            reason = "none can be read" if skipped else "none is registered and healthy"
        elif draining == listed:
            reason = f"all {listed} are draining"
        elif not draining:
            first = next(iter(plan.snapshot.values()))
            example = self._rules.objection(first)
            reason = f"all {listed} are filtered out, such as {first.address}: {example}"
        else:
            filtered = listed - draining
            reason = f"of {listed}, {draining} are draining and {filtered} are filtered out"
        return NoInstances(
            f"{self._supply.target} has no instance to select: {reason}{self._remarks()}"
        )

    def _remarks(self) -> str:
        status = self._supply.status
        unreadable = f". Unreadable records: {status.skipped}" if status.skipped else ""
        why = f"The snapshot is {status.age:.0f} s old" if status.age < inf else status.last_error
        return unreadable + (f". {why}" if status.state is State.STALE else "")


def _checked(key: str | bytes) -> str | bytes:
    if not isinstance(key, str | bytes):
        raise ConfigError(f"a key must be str or bytes, not {type(key).__name__}: use str(key)")
    return key
