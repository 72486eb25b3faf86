"""The environment variables of etcdctl and the consul command."""

import os
import re
from collections.abc import Mapping

from discovery.toolkit import parse_flag, parse_text


def text(variable: str) -> str:
    """Return the variable's value, or an empty string if it is not set."""
    return parse_text(variable, os.environ.get(variable, ""))


def flag(variable: str, *, default: bool = False) -> bool:
    return parse_flag(variable, text(variable) or default)


def endpoints(variable: str) -> str:
    """Return the variable's comma-separated endpoints. As in Go, `:2379` means this host."""
    listed = parse_text(variable, re.sub(r"\s*,\s*", ",", os.environ.get(variable, "")))
    return re.sub(r"(^|,|//)(?=:[0-9]+/?(,|$))", r"\g<1>127.0.0.1", listed)


def fill_in(options: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `options`, with each missing option taken from its variable, if that is set."""
    found = {name: text(variable) for name, variable in variables.items() if name not in options}
    return {**{name: value for name, value in found.items() if value}, **options}


def in_use(options: Mapping[str, str], variables: Mapping[str, str], *others: str) -> list[str]:
    """Name the variables that `fill_in` takes a value from, and any of `others` that are set."""
    wanted = [variable for name, variable in variables.items() if name not in options]
    return [variable for variable in (*wanted, *others) if os.environ.get(variable, "").strip()]
