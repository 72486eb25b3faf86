"""Checking what callers and settings files give."""

import inspect
import math

from ._clock import now
from ._errors import ConfigError


def seconds(name: str, value: object, minimum: float = 0.0) -> float:
    """A duration given as a number or, as settings files do, as a string."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not minimum <= number <= 86400 * 365:
        raise ConfigError(
            f"{name} must be a number of seconds, at least {minimum:g}, not {value!r}"
        )
    return number


def deadline_after(timeout: object) -> float:
    """None is no limit."""
    return math.inf if timeout is None else now() + seconds("timeout", timeout)


def count(name: str, value: object, maximum: float = math.inf) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if type(value) is not int or not 1 <= value <= maximum:
        bounds = ", at least 1" if maximum == math.inf else f" from 1 to {maximum}"
        raise ConfigError(f"{name} must be a whole number{bounds}, not {value!r}")
    return value


def check_callable(function: object, what: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ConfigError(f"{what} must be a plain function, not {function!r}")
