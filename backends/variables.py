"""The environment variables of etcdctl and the consul command."""

import os
import re
from collections.abc import Mapping

from discovery.toolkit import parse_flag, parse_text


def text(variable: str) -> str:
    """It is empty if the variable is not set."""
    return parse_text(variable, os.environ.get(variable, ""))


def flag(variable: str, *, default: bool = False) -> bool:
    return parse_flag(variable, text(variable) or default)


def endpoints(variable: str) -> str:
    """Go reads `:2379` as this host."""
    listed = parse_text(variable, re.sub(r"\s*,\s*", ",", os.environ.get(variable, "")))
    return re.sub(r"(^|,|//)(?=:[0-9]+/?(,|$))", r"\g<1>127.0.0.1", listed)


def fill_in(options: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Add the options that are not given, but for which a variable stands."""
    found = {name: text(variable) for name, variable in variables.items() if name not in options}
    return {**{name: value for name, value in found.items() if value}, **options}


def in_use(options: Mapping[str, str], variables: Mapping[str, str], *others: str) -> list[str]:
    """Those that `fill_in` takes a value from, and those of the `others` that are set."""
    wanted = [variable for name, variable in variables.items() if name not in options]
    return [variable for variable in (*wanted, *others) if os.environ.get(variable, "").strip()]
