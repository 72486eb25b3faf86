"""Validation of arguments, which may come from code or, as text, from a settings file."""

import datetime
import inspect
import math
import re

from .errors import ConfigError

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(ms|s|m|h|d) ?"


def parse_seconds(name: str, value: object, minimum: float = 0.0) -> float:
    """Read a duration from a number, a `timedelta`, or text such as `2.5` or `1m30s`.

    A `ConfigError` mentions `name`.
    """
    try:
        if isinstance(value, datetime.timedelta):
            number = value.total_seconds()
        elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value.strip()):
            number = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, value))
        else:
            number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not minimum <= number <= 86400 * 365:
        raise ConfigError(
            f"{name} must be a number of seconds, at least {minimum:g}, not {value!r}."
            " It may have a unit, as in 500ms, 5s or 1m30s."
        )
    return number


def parse_count(name: str, value: object, maximum: float = math.inf) -> int:
    """Read a positive integer from a number or a string. A `ConfigError` mentions `name`."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if type(value) is not int or not 1 <= value <= maximum:
        bounds = ", at least 1" if maximum == math.inf else f" from 1 to {maximum}"
        raise ConfigError(f"{name} must be a whole number{bounds}, not {value!r}")
    return value


def parse_flag(name: str, value: object) -> bool:
    """Read a boolean as the registries' own tools do, and yes, no, on and off too."""
    word = str(value).strip().lower()
    yes = word in ("1", "t", "true", "yes", "on")
    if not yes and word not in ("0", "f", "false", "no", "off"):
        raise ConfigError(f"{name} must be true or false, not {value!r}")
    return yes


def check_callable(function: object, what: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ConfigError(f"{what} must be a plain function, not {function!r}")
