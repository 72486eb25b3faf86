"""`discovery relay` and `discovery status`."""

import logging
import math
import signal
import sys
from pathlib import Path

import attrs
import click

from discovery import State
from discovery.relay import RelayStatus, SharedWatch, run, statuses

from .options import json_option, log_to_stderr, url_option
from .output import STATE_COLOURS, Output

share_option = click.option(
    "--share",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory of the relay's socket, if the workers name one in their share= option.",
)


@click.command()
@url_option
@share_option
def relay(url: str | None, share: Path | None) -> None:
    """Run this host's relay in the foreground.

    A relay watches the registry on behalf of all the worker processes on a host that use the share=
    option. Run it as the same user as those workers, and with the same URL.
    """
    log_to_stderr(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # a stop, not a failure
    run(url, share=share)


@click.command()
@share_option
@json_option
def status(share: Path | None, as_json: bool) -> None:
    """Show this user's relays, with their workers and watches.

    A relay is the process that watches the registry for a host's workers if they use the share=
    option. Exits with 1 if a relay does not answer, or has a watch that is not LIVE.
    """
    relays, output = statuses(share or True), Output(as_json)
    for each in relays:
        if as_json:
            output.line("", _fields(each))
        else:
            _show(each, output)
    if not relays:
        output.note(
            f"no relay is running {f'in {share}' if share else 'for this user'}. One starts with a"
            " worker's first watch. If the workers give a directory as share=, pass it as --share."
        )
    states = {watch.status.state for each in relays for watch in each.watches}
    sys.exit(any(each.error for each in relays) or bool(states - {State.LIVE}))


def _show(relay: RelayStatus, output: Output) -> None:
    if relay.error:
        process = f", process {relay.pid}" if relay.pid else ""
        output.line(f"relay at {relay.socket}{process}: {relay.error}", {}, "red")
        return
    output.line(f"relay of {relay.registry}, process {relay.pid}", {})
    output.line(f"  socket   {relay.socket}", {})
    output.line(f"  log      {relay.log or 'its standard error'}", {})
    output.line(f"  workers  {' '.join(map(str, relay.workers)) or 'none'}", {})
    for watch in sorted(relay.watches, key=lambda watch: (str(watch.target), watch.ttl)):
        status = watch.status
        text = (
            f"  {status.state.name:8} {watch.target}  age={status.age:.1f}s  ttl={watch.ttl:g}s"
            f"  entries={status.entries}  workers={watch.workers}"
        )
        text += f"  skipped={status.skipped}" if status.skipped else ""
        text += f"  {status.last_error}" if status.last_error else ""
        output.line(text, {}, STATE_COLOURS.get(status.state, "yellow"))


def _fields(relay: RelayStatus) -> dict[str, object]:
    return {
        "socket": str(relay.socket),
        "error": relay.error and str(relay.error),
        "pid": relay.pid,
        "registry": relay.registry,
        "log": relay.log and str(relay.log),
        "workers": relay.workers,
        "watches": [_watch_fields(watch) for watch in relay.watches],
    }


def _watch_fields(watch: SharedWatch) -> dict[str, object]:
    status = watch.status
    return {
        "kind": watch.target.kind,
        "target": "".join(attrs.astuple(watch.target)),
        "ttl": watch.ttl,
        "workers": watch.workers,
        "state": status.state.value,
        "age": None if status.age == math.inf else round(status.age, 3),
        "error": status.last_error and str(status.last_error),
        "endpoint": status.endpoint,
        "entries": status.entries,
        "skipped": status.skipped,
    }
