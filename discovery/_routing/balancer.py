"""The public face of routing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Literal

from .._arguments import check_callable, count, seconds
from .._errors import ConfigError, NoInstances
from .._instance import Instance, check_meta, check_tags
from .._process import KNOWN_PID, PerProcess, current_pid
from .._watcher import Watcher
from .outliers import Outliers
from .policy import Policy
from .traffic import Plan, Traffic


class Attempt:
    """One request to an instance. Leaving the `with` block by an exception is a failure."""

    def __init__(self, traffic: Traffic, address: str) -> None:
        self._traffic: Traffic | None = traffic
        self._address = address
        traffic.begin(address)

    def fail(self) -> None:
        """End it as a failure although nothing was raised, as for a status of 503."""
        self._end(failed=True)

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, exc_type: object, error: object, traceback: object) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        self._end(failed=None if interrupted else error is not None)

    def _end(self, *, failed: bool | None) -> None:
        traffic, self._traffic = self._traffic, None
        if traffic:
            traffic.end(self._address, failed=failed)


class Balancer:
    """Shares requests out among a service's instances. Safe from any thread.

    tags, meta, where: use only instances that have all these tags, these meta entries, and for
        which the predicate is true. It is asked when an instance changes, not per request.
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
    ) -> None:
        if not isinstance(watcher, Watcher) or not watcher._of_service:
            raise ConfigError(f"a balancer needs client.watch_service(name), not {watcher!r}")
        if strategy not in ("round_robin", "least_requests"):
            raise ConfigError(f"strategy is 'round_robin' or 'least_requests', not {strategy!r}")
        if where is not None:
            check_callable(where, "where")
        self._watcher = watcher
        ramp = seconds("slow_start", slow_start)
        policy = Policy(
            frozenset(check_tags(tags)),
            check_meta(meta or {}),
            where,
            zone,
            ramp,
            strategy == "least_requests",
        )
        after, duration = count("eject_after", eject_after), seconds("eject_for", eject_for)
        self._traffic: PerProcess[Traffic] = PerProcess(
            lambda inherited: Traffic(policy, Outliers(after, duration))
        )
        # This process's parts, so that a `select` with nothing new to plan need not look them up.
        self._found = -1, watcher._watch.get().replica, self._traffic.get()

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """The next instance, or the one that `key` hashes to. Raises `NoInstances`."""
        pid, replica, traffic = self._found
        plan = traffic.latest
        if not (
            pid == KNOWN_PID[0]
            and plan is not None
            and plan.snapshot is replica.snapshot
            and plan.expires_at == inf
            and not replica.closed
            and max_age is None
        ):
            # The pid is read first: under gevent, this call may end in a forked child.
            pid, replica = current_pid(), self._watcher._started().replica
            traffic = self._traffic.get()
            plan = traffic.plan(self._watcher.snapshot(max_age))
            self._found = pid, replica, traffic
        if not plan.best:
            raise self._nobody(plan)
        if key is None:
            return plan.best[plan.pick()]
        return traffic.by_key(plan, key if type(key) is str else _checked(key))

    def candidates(
        self, key: str | bytes | None = None, *, max_age: float | None = None
    ) -> Iterator[Instance]:
        """What `select` would give, and then every other instance once, in order of preference.

        A registry that returns from an outage may expire every record before their owners renew
        them. For one `ttl`, an empty service therefore falls back on the instances from before,
        and a watch that has just started waits a few seconds for an instance.
        """
        traffic, snapshot = self._traffic.get(), self._watcher.snapshot(max_age)
        plan = traffic.plan(snapshot or self._watcher._instead_of_empty())
        if not plan.best:
            raise self._nobody(plan)
        if key is None:
            return _in_order(plan, plan.pick())
        return traffic.fallbacks(plan, _checked(key))

    def attempt(self, instance: Instance) -> Attempt:
        """Count a request as in flight for a `with` block, and learn from how that ends."""
        return Attempt(self._traffic.get(), instance.address)

    def _eligible(self) -> Mapping[str, Instance]:
        """By address, as of the last selection. It is the same object until that changes."""
        return self._traffic.get().eligible

    def _nobody(self, plan: Plan) -> NoInstances:
        listed, draining = len(plan.snapshot), sum(i.draining for i in plan.snapshot.values())
        reason = f"of {listed}, {draining} are draining and {listed - draining} are filtered out"
        return NoInstances(
            f"{self._watcher._target} has no instance to select:"
            f" {reason if listed else 'none is registered and healthy'}"
        )


def _checked(key: str | bytes) -> str | bytes:
    if not isinstance(key, str | bytes):
        raise ConfigError(f"a key must be str or bytes, not {type(key).__name__}: use str(key)")
    return key


def _in_order(plan: Plan, first: int) -> Iterator[Instance]:
    size = len(plan.best)
    yield from (plan.best[(first + step) % size] for step in range(size))
    for tier in plan.tiers[1:]:
        yield from tier.values()
