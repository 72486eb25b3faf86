"""The `discovery` command as a process."""

import contextlib
import json
import logging
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from discovery._cli import main

from .waiting import eventually

DISCOVERY = [sys.executable, "-m", "discovery"]


def run(*arguments, **options):
    return subprocess.run(
        [*DISCOVERY, *arguments], capture_output=True, text=True, timeout=60, **options
    )


def invoke(*arguments):
    """As `run`, but in this process, which is ten times as quick."""
    runner = CliRunner()
    runner.mix_stderr = False  # click 8.1 needs this to keep the two outputs apart
    with mock.patch("signal.signal"), mock.patch.multiple(logging.root, handlers=[], level=0):
        result = runner.invoke(main, arguments, prog_name="discovery", catch_exceptions=False)
    logging.root.setLevel(logging.root.level)  # this clears what loggers have cached
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


@contextlib.contextmanager
def running(command, **options):
    """A process whose output gathers in `.lines`, and that does not outlive the block."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **{**pipes, **options}) as process:
        process.lines = []
        reader = threading.Thread(target=process.lines.extend, args=[process.stdout])
        reader.start()
        try:
            yield process
        finally:
            process.kill()
            reader.join(10)


def events(process):
    return [json.loads(line) for line in list(process.lines) if line.startswith("{")]


def prints(process, text):
    try:
        return eventually(lambda: next((x for x in list(process.lines) if text in x), None))
    except AssertionError:
        raise AssertionError(f"no {text!r} in:\n{''.join(process.lines)}") from None


def python(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code), *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=100, cwd=Path(__file__).parent
    )
    assert result.returncode == 0, result.stderr
    return result
