"""The finished steps of a run, so that it can go on after it was cut short."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from .results import Results, Series

ROOT = Path(__file__).parent.parent
MEASURED = ("discovery", "backends", "benchmarks", "testbed")


class Checkpoint:
    def __init__(self, path: Path, options: object) -> None:
        self.results = Results()
        self._path = path
        self._finished: list[str] = []
        digest = hashlib.sha256(repr((options, self.results.about)).encode())
        for folder in MEASURED:
            for source in sorted((ROOT / folder).rglob("*.py")):
                digest.update(source.read_bytes())
        self._run = digest.hexdigest()

    def restore(self) -> None:
        if not self._path.exists():
            return
        saved = json.loads(self._path.read_bytes())
        if saved["run"] != self._run:
            raise click.ClickException(
                f"{self._path} is from other code, options or versions; leave out --resume"
            )
        self._finished = saved["finished"]
        self.results.about = saved["about"]
        self.results.samples = {Series(*series): values for series, values in saved["samples"]}

    def remaining(self, steps: Iterable[str]) -> Iterator[str]:
        """The unfinished steps. Each counts as finished when the loop asks for the next."""
        for step in steps:
            if step not in self._finished:
                yield step
                self._finished.append(step)
                self._save()

    def _save(self) -> None:
        saved = {
            "run": self._run,
            "finished": self._finished,
            "about": self.results.about,
            "samples": list(self.results.samples.items()),
        }
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(saved))
        draft.replace(self._path)
