"""Samples, one for each round, and their file."""

import json
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

PACKAGES: tuple[str, ...]
PACKAGES = ("grpcio", "h2", "h11", "python3-etcd3", "etcd3gw", "py-consul", "uhashring", "msgspec")
PACKAGES += ("kubernetes", "lightkube")


class Series(NamedTuple):
    measure: str
    """With its unit, after a comma."""
    backend: str
    contender: str
    case: int | str
    """A number of instances or watchers, or the name of a fault."""


class Results:
    """A sample of None says that the contender never got there."""

    def __init__(self) -> None:
        self.samples: dict[Series, list[float | None]] = {}
        self.about = {
            "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
            "python": platform.python_version(),
            **{package: metadata.version(package) for package in PACKAGES},
        }

    def add(self, series: Series, value: float | None, scale: float = 1.0) -> None:
        self.samples.setdefault(series, []).append(None if value is None else value * scale)

    def finished(self, series: Series) -> list[float]:
        return [value for value in self.samples.get(series, ()) if value is not None]

    def save(self, path: Path) -> None:
        rows = [{**series._asdict(), "samples": values} for series, values in self.samples.items()]
        path.write_text(json.dumps({"about": self.about, "results": rows}, indent=1) + "\n")


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
