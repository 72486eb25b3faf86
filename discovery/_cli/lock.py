"""`discovery lock`."""

import logging
import os
import sys

import click

from discovery import Client

from .options import Seconds, json_option, log_to_stderr, ttl_option, url_option
from .output import Output
from .wrapping import Supervisor, WrappingCommand

BUSY, LOST = 75, 76  # exit statuses. Few commands use these themselves.
MAX_PATIENCE = 3.0  # caps the default of --kill-after at a twentieth of a lock's longest `ttl`


@click.command(cls=WrappingCommand)
@click.argument("name")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@url_option
@ttl_option
@json_option
@click.option("--timeout", type=Seconds(), help="How long to wait for the lock. Default: for ever.")
@click.option(
    "--kill-after",
    type=Seconds(),
    help="If the lock is lost, COMMAND gets SIGTERM, and SIGKILL this much later. Default: a"
    " twentieth of --ttl.",
)
def lock(
    name: str,
    command: tuple[str, ...],
    url: str | None,
    ttl: float | None,
    as_json: bool,
    timeout: float | None,
    kill_after: float | None,
) -> None:
    """Run COMMAND while holding the lock NAME.

    COMMAND finds the lock's fencing token, a number that rises with each new holder, in
    $DISCOVERY_LOCK_TOKEN. The exit status is COMMAND's own, 75 if someone else still holds the lock
    after --timeout, or 76 if the lock was lost. A --ttl of over 60 s counts as 60 s.
    """
    log_to_stderr(logging.INFO if os.isatty(2) else logging.ERROR)  # cron mails whatever is printed
    output = Output(as_json)

    def end(event: str, text: str, status: int) -> None:
        if as_json:
            output.event(event, text)
        output.note(f"discovery: {text}")
        sys.exit(status)

    with Client(url, ttl=ttl) as client:
        settings, wanted = client.backend.settings, client.lock(name)
        if settings.url.backend == "memory":
            output.note("discovery: a lock on memory:// keeps no other process out")
        if not wanted.acquire(timeout):
            end("busy", f"someone else holds the lock {name!r}", BUSY)
        log_to_stderr(logging.ERROR)  # from here on, the output is the command's
        if as_json:
            output.event("acquired", "", token=wanted.token)
        patience = min(settings.ttl / 20, MAX_PATIENCE) if kill_after is None else kill_after
        variables = {"DISCOVERY_LOCK_TOKEN": str(wanted.token)}
        supervisor = Supervisor(command, variables, foreground=True, patience=patience)
        was_allowed = supervisor.run(allowed=lambda: wanted.held)
        if not (wanted.release() and was_allowed):
            end("lost", f"the lock {name!r} was lost while the command ran", LOST)
    supervisor.exit()
