"""`discovery get` and `discovery write`."""

import os
import sys

import click

from discovery import Client

from .options import json_option, url_option
from .output import Output


@click.command()
@click.argument("key")
@url_option
@json_option
def get(key: str, url: str | None, as_json: bool) -> None:
    """Print the value of KEY. Exits with 1 if there is no such key."""
    with Client(url, share=False) as client:
        value = client.get(key)
    if value is None:
        raise click.ClickException(f"there is no key {key!r}")
    if as_json:
        Output(as_json).entry(key, value)
    elif sys.stdout.isatty():
        for line in value.decode(errors="backslashreplace").splitlines():
            Output(as_json).line(line, {})
    else:
        click.echo(value, nl=False)  # exactly as it is stored


@click.command()
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--delete", "deletions", multiple=True, metavar="KEY", help="A key to delete. May be repeated."
)
@url_option
def write(pairs: tuple[str, ...], deletions: tuple[str, ...], url: str | None) -> None:
    """Set and delete several keys in one step. Either all of them change, or none does."""
    values: dict[str, bytes | None] = dict.fromkeys(deletions)
    for place, pair in enumerate(pairs, 1):
        key, equals, value = pair.partition("=")
        if not equals:  # the argument may be part of a secret, so the error does not quote it
            raise click.UsageError(f"Argument {place} is not KEY=VALUE.")
        if key in values:
            raise click.UsageError(f"The key {key!r} is given twice.")
        values[key] = os.fsencode(value)
    if not values:
        raise click.UsageError("Give a KEY=VALUE, or --delete KEY.")
    with Client(url, share=False) as client:
        client.write(values)
