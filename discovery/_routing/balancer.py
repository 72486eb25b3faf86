"""The public face of routing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from math import inf
from typing import Any, Literal

from .._model import (
    ConfigError,
    Instance,
    NoInstances,
    State,
    check_callable,
    check_meta,
    check_port_name,
    check_tags,
    parse_count,
    parse_seconds,
)
from .._threads import KNOWN_PID, PerProcess, Process, deadline_after, now
from .._watch import Watcher
from .attempt import Attempt
from .explanation import Explanation
from .outliers import Outliers
from .policy import Policy
from .supply import Supply
from .traffic import Plan, Traffic


class Balancer:
    """Shares requests out among a service's instances. Safe from any thread.

    tags, meta, where: use only instances that have all these tags, these meta entries, and for
        which the predicate is true. It is asked when an instance changes, not per request.
    port: use only instances that have a port of this name.
    zone: prefer instances whose `meta["zone"]` is this, while any of them works.
    strategy: "round_robin", or "least_requests" in flight. Both respect weights.
    slow_start: seconds over which a newcomer's weight grows from a tenth to the whole.
    eject_after, eject_for: this many failures in a row eject an instance for this many seconds,
        and twice as long each further time. If all are ejected, all are used.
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
    ) -> None:
        # Users make balancers from watchers, and must not see this part of one.
        if not isinstance(supply := getattr(watcher, "_supply", None), Supply):
            raise ConfigError(f"a balancer needs client.watch_service(name), not {watcher!r}")
        if strategy not in ("round_robin", "least_requests"):
            raise ConfigError(f"strategy is 'round_robin' or 'least_requests', not {strategy!r}")
        if where is not None:
            check_callable(where, "where")
        self._supply = supply
        ramp = parse_seconds("slow_start", slow_start)
        self._policy = policy = Policy(
            frozenset(check_tags(tags)),
            check_meta(meta or {}),
            where,
            zone,
            ramp,
            strategy == "least_requests",
            None if port is None else check_port_name(port),
        )
        after = parse_count("eject_after", eject_after)
        duration = parse_seconds("eject_for", eject_for)
        self._traffic: PerProcess[Traffic] = PerProcess(
            lambda inherited: Traffic(
                supply.target,
                policy,
                Outliers(after, duration),
                supply.counters.get(),
                recall=supply.recall,
            )
        )
        supply.learnt.add(self._traffic)
        # A pid, with that process's `Latest` and traffic, so that `select` need not look them up.
        self._cached: tuple[int, Any, Any] = -1, None, None

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """The next instance, or the one that `key` hashes to. Raises `NoInstances`.

        A registry that returns from an outage may expire every record before their owners renew
        them. For one `ttl`, the instances from before are therefore used if there is no other.
        """
        pid, latest, traffic = self._cached  # the first lines of `_plan` again, to spare a call
        plan: Plan
        if not (
            pid == KNOWN_PID[0]
            and (plan := traffic.latest) is not None
            and plan.snapshot is latest.snapshot
            and plan.expires_at == inf
            and not latest.closed
            and max_age is None
        ):
            traffic, plan = self._plan(max_age)
            if not plan.best and self._supply.began_in_outage:
                traffic, plan = self._plan(max_age, wait_until=inf)
            self._require_instances(plan, max_age)
        if key is None:
            return plan.best[plan.pick()]
        return traffic.by_key(plan, key if type(key) is str else _checked(key))  # type: ignore[no-any-return]

    def candidates(
        self,
        key: str | bytes | None = None,
        *,
        max_age: float | None = None,
        timeout: float | None = None,
    ) -> Iterator[Instance]:
        """What `select` would give, and then every other instance once, in order of preference.

        A host that has not been offered yet comes before another port of one that has. A watch
        that has just started waits a few seconds for an instance, or `timeout`.
        """
        deadline = deadline_after(timeout)
        if timeout is not None:
            self._supply.await_first_sync(deadline)
        traffic, plan = self._plan(max_age, wait_until=deadline)
        self._require_instances(plan, max_age)
        if key is not None:
            return _across_hosts(traffic.fallbacks(plan, _checked(key)), plan)
        order = _across_hosts(_in_order(plan, first := plan.pick()), plan)
        # Most calls need only the first, and so never pay for starting and closing the generators.
        return chain([plan.best[first]], islice(order, 1, None))

    def attempt(self, instance: Instance, *, retry: bool = False) -> Attempt:
        """Count a request as in flight for a `with` block, and learn from how that ends."""
        traffic = self._traffic.get()
        key = plan.eligible.key_of(instance) if (plan := traffic.latest) else instance.address
        return Attempt(traffic, key, retry)

    def explain(self) -> Explanation:
        """Whether each instance is used now, and why not. It waits for the first sync."""
        traffic, plan = self._plan(None)
        source = ", from before an outage" if plan.outage else ""
        used = f"{len(plan.best)} of {len(plan.eligible.snapshot)} instances are used{source}"
        summary = f"{self._supply.target}: {used}{self._remarks()}"
        standings = tuple(traffic.standings(plan))
        return Explanation(summary if plan.best else str(self._no_instances(plan)), standings)

    @property
    def eligible(self) -> Mapping[str, Instance]:
        """The instances that it may use now, by address. It waits for the first sync.

        It is the same object until they change, which makes it cheap to prune connections by.
        """
        return self._plan(None)[0].eligible

    def _plan(self, max_age: float | None, wait_until: float = -inf) -> tuple[Traffic, Plan]:
        """`wait_until` limits a young watch's wait for an empty service to fill."""
        pid, latest, traffic = self._cached
        if pid == KNOWN_PID[0] and latest.snapshot and not latest.closed and max_age is None:
            return traffic, traffic.plan(latest.snapshot)
        # The pid is read first: under gevent, this call may end in a forked child.
        pid, latest, traffic = Process().pid, self._supply.latest(), self._traffic.get()
        snapshot = self._supply.snapshot(max_age, wait_until)
        if latest is not None:
            self._cached = pid, latest, traffic
        return traffic, traffic.plan(snapshot)

    def _require_instances(self, plan: Plan, max_age: float | None) -> None:
        oldest = inf if max_age is None else parse_seconds("max_age", max_age)
        if not plan.best or (plan.outage and now() - plan.outage.proven_at > oldest):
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
            example = self._policy.objection(first)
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
        stale = f". The snapshot is {status.age:.0f} s old" if status.state is State.STALE else ""
        return unreadable + stale


def _checked(key: str | bytes) -> str | bytes:
    if not isinstance(key, str | bytes):
        raise ConfigError(f"a key must be str or bytes, not {type(key).__name__}: use str(key)")
    return key


def _in_order(plan: Plan, first: int) -> Iterator[Instance]:
    size = len(plan.best)
    yield from (plan.best[(first + step) % size] for step in range(size))
    for tier in plan.tiers[1:]:
        yield from tier.values()


def _across_hosts(order: Iterable[Instance], plan: Plan) -> Iterator[Instance]:
    """Each host's first, then each host's second, and so on. The ejected stay last."""
    offered: dict[str, int] = {}
    later: list[tuple[bool, int, int, Instance]] = []
    for instance in order:
        rank = offered[instance.host] = offered.get(instance.host, -1) + 1
        ejected = plan.eligible.key_of(instance) in plan.ejected
        if offered == {instance.host: 0} or not (rank or ejected):
            yield instance
        else:
            later.append((ejected, rank, len(later), instance))
    yield from (each[-1] for each in sorted(later))
