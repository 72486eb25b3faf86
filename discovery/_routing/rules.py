"""What the application asks of a balancer."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from .._model import (
    ConfigError,
    Instance,
    check_callable,
    check_meta,
    check_port_name,
    check_tags,
    parse_count,
    parse_seconds,
)

WHOLE = 10_000  # shares are counted in hundredths of a percent
RAMP_STEPS = 10


def _tags(tags: Iterable[str]) -> frozenset[str]:
    return frozenset(check_tags(tags))


def _meta(meta: Mapping[str, str] | None) -> Mapping[str, str]:
    return check_meta(meta or {})


def _port(port: str | None) -> str | None:
    return None if port is None else check_port_name(port)


def _strategy(strategy: str) -> str:
    if strategy not in ("round_robin", "least_requests"):
        raise ConfigError(f"strategy is 'round_robin' or 'least_requests', not {strategy!r}")
    return strategy


def _split(split: Mapping[str, Any] | None) -> Mapping[str, float]:
    """Check a split and sort it by tag, so that the order of the caller's dict does not matter."""
    split = {} if split is None else split
    if not isinstance(split, Mapping) or not all(isinstance(t, str) and t.strip() for t in split):
        raise ConfigError(f"split must map tags to percents, as in {{'canary': 5}}, not {split!r}")
    percents = {tag: _percent(tag, split[tag]) for tag in sorted(split)}
    if (total := round(sum(percents.values()), 2)) > 100:
        raise ConfigError(f"the percents of split add up to {total:g}, which is more than 100")
    return percents


def _percent(tag: str, value: Any) -> float:
    try:
        percent = float(value.strip().removesuffix("%") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        percent = math.nan
    if isinstance(value, bool) or not (percent == 0 or 0.01 <= percent <= 100):
        raise ConfigError(f"split has {value!r} for {tag!r}: use 0, or a percent from 0.01 to 100")
    return percent


def _slow_start(seconds: object) -> float:
    return parse_seconds("slow_start", seconds)


def _eject_for(seconds: object) -> float:
    return parse_seconds("eject_for", seconds)


def _keep_last(seconds: object) -> float:
    return parse_seconds("keep_last", 0 if seconds is None else seconds)


def _eject_after(count: object) -> int:
    return parse_count("eject_after", count)


@attrs.frozen(kw_only=True)
class Rules:
    """The arguments of `Balancer`, checked."""

    tags: frozenset[str] = attrs.field(default=(), converter=_tags)
    meta: Mapping[str, str] = attrs.field(default=None, converter=_meta)
    where: Callable[[Instance], object] | None = None
    port: str | None = attrs.field(default=None, converter=_port)
    zone: str | None = None
    split: Mapping[str, float] = attrs.field(default=None, converter=_split)
    strategy: str = attrs.field(default="round_robin", converter=_strategy)
    slow_start: float = attrs.field(default=0.0, converter=_slow_start)
    eject_after: int = attrs.field(default=3, converter=_eject_after)
    eject_for: float = attrs.field(default=5.0, converter=_eject_for)
    keep_last: float = attrs.field(default=0.0, converter=_keep_last)

    def __attrs_post_init__(self) -> None:
        if self.where is not None:
            check_callable(self.where, "where")

    def updated(self, changes: Mapping[str, Any]) -> "Rules":
        names = attrs.fields_dict(Rules)
        if unknown := changes.keys() - names:
            raise ConfigError(f"a balancer has no rule {min(unknown)!r}: it has {', '.join(names)}")
        return attrs.evolve(self, **changes)

    @property
    def has_filters(self) -> bool:
        return bool(self.tags or self.meta or self.where or self.port)

    def objection(self, instance: Instance) -> str | None:
        """Return why the filters leave the instance out, or None if they accept it."""
        if not self.tags.issubset(instance.tags):
            return f"it lacks the tag {min(self.tags.difference(instance.tags))!r}"
        if self.port and self.port not in instance.ports:
            return f"it has no port named {self.port!r}"
        for key, value in self.meta.items():
            if instance.meta.get(key) != value:
                return f"its meta {key!r} is not {value!r}"
        return "where= is false for it" if self.where and not self.where(instance) else None

    def allows(self, instance: Instance) -> bool:
        return not (instance.draining or self.objection(instance))

    def group_of(self, instance: Instance) -> str | None:
        """Return the first of the split's tags that the instance has, or None if it has none."""
        return next((tag for tag in self.split if tag in instance.tags), None)

    def group_shares(self) -> dict[str | None, int]:
        """Return the share of each group of the split. The shares add up to `WHOLE`."""
        shares: dict[str | None, int] = {None: 0}
        shares.update((tag, round(percent * WHOLE / 100)) for tag, percent in self.split.items())
        shares[None] = max(0, WHOLE - sum(shares.values()))
        return shares

    def is_near(self, instance: Instance) -> bool:
        return self.zone is None or instance.meta.get("zone") == self.zone

    def ramp(self, arrived_at: float, now: float) -> tuple[int, float]:
        """Return a new instance's slow-start weight in tenths, and the time when it next grows."""
        step = self.slow_start / (RAMP_STEPS - 1)
        if now >= arrived_at + self.slow_start:
            return RAMP_STEPS, math.inf
        taken = int((now - arrived_at) / step) + 1
        return taken, arrived_at + taken * step
