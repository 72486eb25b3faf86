"""`discovery services`, and `discovery list --all`."""

import collections
import logging

import attrs
import click

from discovery import Client
from discovery.backend import Connection, Service

from .._client import ask, parts_of, parts_with
from .hints import about_an_empty_service
from .options import json_option, log_to_stderr, url_option
from .output import Output, describe

_COLOURS = {"serving": None, "draining": "yellow", "failing": "red", "unreadable": "red"}


@click.command()
@url_option
@json_option
def services(url: str | None, as_json: bool) -> None:
    """Print every service, with counts of its instances.

    The columns count the instances that are serving, draining or failing their check, and the
    records that cannot be read.
    """
    log_to_stderr(logging.WARNING)  # shows, for example, the warning that ACLs hide some services
    with Client(url, share=False) as client:
        output = Output(as_json)
        output.for_each(client, parts_of(client), lambda part: _show_counts(part, output, as_json))


def _show_counts(client: Client, output: Output, as_json: bool) -> None:
    counts = ask(client, _count)
    width = max(map(len, ["SERVICE", *counts]))
    if not counts:
        output.note("(empty)")
    elif not as_json:
        output.line("  ".join(["SERVICE".ljust(width), *map(str.upper, _COLOURS)]), {})
    for name, count in sorted(counts.items()):
        numbers = {condition: count[condition] for condition in _COLOURS}
        cells = (str(number).rjust(len(condition)) for condition, number in numbers.items())
        text = "  ".join([name.ljust(width), *cells])
        output.line(text, {"service": name, **numbers}, None if count["serving"] else "red")


def _count(connection: Connection) -> dict[str, collections.Counter[str]]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for found in connection.inspect(None):
        counts[found.service][found.condition] += 1
    return counts


def show_all(client: Client, name: str, output: Output) -> None:
    client.watch_service(name)  # this checks the name, and starts nothing
    parts = parts_with(client, Service(name := name.strip()))
    output.for_each(client, parts, lambda part: _show_records(part, name, output))


def _show_records(client: Client, name: str, output: Output) -> None:
    records = ask(client, lambda connection: list(connection.inspect(name)))
    for _, key, instance, condition, reason, _ in sorted(records, key=lambda found: found.key):
        text = describe(key, attrs.evolve(instance, draining=False)) if instance else key
        value = attrs.asdict(instance) if instance else None
        fields = {"key": key, "value": value, "condition": condition, "reason": reason or None}
        if reason:
            text += f"  ({reason})"
        output.line(f"{condition:10}  {text}", fields, _COLOURS[condition])
    if not records:
        output.note("(empty)" + about_an_empty_service(client, name))
