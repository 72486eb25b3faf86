"""The finished sections of a run, so that it can go on after it was cut short."""

import hashlib
import json
from pathlib import Path

import click

from .results import Results, Series

ROOT = Path(__file__).parent.parent
MEASURED = ("discovery", "backends", "benchmarks", "testbed")


class Checkpoint:
    def __init__(self, path: Path, results: Results, options: object) -> None:
        self.finished: list[str] = []
        self._path, self._results = path, results
        digest = hashlib.sha256(repr((options, results.about)).encode())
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
        self.finished = saved["finished"]
        self._results.about = saved["about"]
        self._results.samples = {Series(*series): values for series, values in saved["samples"]}

    def finish(self, section: str) -> None:
        self.finished.append(section)
        saved = {
            "run": self._run,
            "finished": self.finished,
            "about": self._results.about,
            "samples": list(self._results.samples.items()),
        }
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(saved))
        draft.replace(self._path)
