"""Validation of arguments, which may come from code or, as text, from a settings file."""

import datetime
import inspect
import json
import math
import os
import re
from pathlib import Path

from .errors import ConfigError

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(ms|s|m|h|d) ?"
_PLACEHOLDER = r"\$\{[^}]*\}?|\{\{.*?\}\}|<no value>|\$\([^)]*\)"
_MISSING = ("None", "null", "nil", "undefined")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"


def unquoted(text: str) -> str:
    """Strip the whitespace, byte order mark and quotes that an env file leaves around a value."""
    text = text.removeprefix("\ufeff").strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].strip() if is_quoted else text


def parse_text(name: str, value: object) -> str:
    """Clean up a setting from an env file or a template. An empty result means "not given".

    Raises `ConfigError` for a likely mistake, such as a placeholder that was not filled in. The
    error mentions `name`, and shows the value unless the name is that of a secret.
    """
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if not isinstance(value, str | int):
        raise ConfigError(f"{name} must be a string, not {type(value).__name__}")
    text = unquoted(str(value))
    if text in _MISSING:
        raise ConfigError(f"{name}={text} looks like an unset template variable: leave it empty")
    if re.search("token$|password|secret|auth|user", name, re.IGNORECASE):  # any text is valid
        if re.fullmatch(_PLACEHOLDER, text):
            raise ConfigError(f"{name} is a placeholder that was never filled in")
        return text
    if "-----BEGIN" in text:
        raise ConfigError(f"{name} holds a certificate or a key itself: give the path of its file")
    if re.search(_PLACEHOLDER + r"|\$[A-Za-z_]{2}", text):
        mistake = "has a placeholder that was never filled in"
    elif text and (text[0] in _QUOTES or text[-1] in _QUOTES):
        mistake = "has a stray quote"
    elif re.search(r"\s#(\s|$)", text):
        mistake = "seems to end in a comment"
    elif re.search("[\x00-\x1f\u200b-\u200f\ufeff]", text):
        mistake = "has a character that cannot be seen"
    else:
        return text
    shown = name if "@" in text else f"{name}={text!r}"  # an address may have a password
    raise ConfigError(f"{shown} {mistake}")


def read_text(path: str) -> str:
    """Read a small file in UTF-8, UTF-16 or UTF-32. Raises `OSError` or `UnicodeError`."""
    data = Path(path).read_bytes()
    return data.decode(json.detect_encoding(data), "surrogateescape")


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
    """Read a boolean from true/false, t/f, 1/0, yes/no or on/off, or raise `ConfigError`."""
    word = str(value).strip().lower()
    yes = word in ("1", "t", "true", "yes", "on")
    if not yes and word not in ("0", "f", "false", "no", "off"):
        raise ConfigError(f"{name} must be true or false, not {value!r}")
    return yes


def check_callable(function: object, what: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ConfigError(f"{what} must be a plain function (not async), but is {function!r}")
