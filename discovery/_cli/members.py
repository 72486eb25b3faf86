"""`discovery members`."""

import click

from discovery import Client

from .options import json_option, timeout_option, ttl_option, url_option
from .output import Output
from .watch import fail_after_option, follow, show


@click.command()
@click.option("--watch", is_flag=True, help="Keep running, and print each change.")
@url_option
@ttl_option
@json_option
@timeout_option
@fail_after_option
def members(
    watch: bool,
    url: str | None,
    ttl: float | None,
    as_json: bool,
    timeout: float,
    fail_after: float | None,
) -> None:
    """Print the registry's own servers, with their health and role."""
    with Client(url, ttl=ttl, share=None if watch else False) as client:
        if watch:
            follow(client.watch_members(), Output(as_json), fail_after)
        else:
            show(client.watch_members(), Output(as_json), timeout)
