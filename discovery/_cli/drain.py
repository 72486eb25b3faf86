"""`discovery drain` and `discovery undrain`."""

import contextlib
import getpass
import os
import re
import socket
import time

import click

from discovery import Client, ConfigError, DiscoveryError, NotReady, Refused, Unavailable
from discovery.backend import AgentConnection, Connection, Drain, Key, Listing

from .._client import ask, connect_to, registering_parts
from .hints import about_an_empty_service, nearest
from .options import Seconds, json_option, url_option
from .output import Output

MAX_REASON = 500
POLL = 0.1

timeout_option = click.option(
    "--timeout",
    type=Seconds(),
    default=30,
    show_default=True,
    help="How long to wait for the instance's process to confirm.",
)


class _Absent(Refused):
    """The registry has no such record."""


@click.command()
@click.argument("name")
@click.argument("id")
@click.option("--reason", default="", help="Why it is drained. `discovery list --all` shows this.")
@url_option
@json_option
@timeout_option
def drain(name: str, id: str, reason: str, url: str | None, as_json: bool, timeout: float) -> None:
    """Take an instance out of rotation, so that it gets no requests.

    NAME is the service. ID is the instance's id as `discovery list NAME` shows it, by default its
    HOST:PORT. The drain lasts until `discovery undrain`, or until the registration ends.
    """
    if len(reason) > MAX_REASON or re.search("[\ud800-\udfff]", reason):
        raise ConfigError(f"--reason must be valid text of at most {MAX_REASON} characters")
    _order(url, (name.strip(), id), Drain(_who(), reason.strip()), Output(as_json), timeout)


@click.command()
@click.argument("name")
@click.argument("id")
@url_option
@json_option
@timeout_option
def undrain(name: str, id: str, url: str | None, as_json: bool, timeout: float) -> None:
    """Put an instance back into rotation after `discovery drain`.

    NAME is the service, and ID is the instance's id, by default its HOST:PORT.
    """
    _order(url, (name.strip(), id), None, Output(as_json), timeout)


def _who() -> str:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return re.sub(r"[^\w.@-]", "_", f"{user}@{socket.gethostname()}")


def _order(url: str | None, key: Key, order: Drain | None, output: Output, timeout: float) -> None:
    """Set the drain (None ends it) in every registry that has the record, even if one fails."""
    absences: list[Refused] = []

    def order_in(part: Client) -> None:
        with contextlib.ExitStack() as stack:
            try:
                found = _find(part, key, stack)
            except _Absent as absence:
                absences.append(absence)
                if len(parts) > 1:
                    output.note(str(absence))
            else:
                _carry_out(*found, key, order, output, timeout)

    with Client(url, share=False) as client:
        parts = registering_parts(client)
        client.watch_service(key[0])  # this checks the name, and starts nothing
        output.for_each(client, parts, order_in)
    if len(absences) == len(parts):
        raise absences[0]


def _carry_out(
    connection: Connection,
    before: Listing,
    key: Key,
    order: Drain | None,
    output: Output,
    timeout: float,
) -> None:
    after = _apply(connection, key, before, order, timeout)
    with contextlib.suppress(DiscoveryError):  # the drain is done, and only the warning is lost
        if order and not _serving(connection, key[0]):
            output.note(f"warning: no instance of {key[0]!r} serves now")
    assert before.record and after.record
    drain, own = after.record.drain, after.record.instance.draining
    changed = bool(before.record.drain) != bool(drain)
    if drain:
        text = f"is {drain}" if changed else f"was already {drain}"
    else:
        text = "is no longer drained" if changed else "was not drained"
        if own:
            text += ", but its own process keeps it draining"
    fields = {"service": key[0], "id": key[1], "changed": changed, "draining": bool(drain) or own}
    details = {"by": drain and drain.by, "reason": drain and drain.reason}
    output.line(f"{_describe(key)} {text}", {**fields, **details})


def _find(client: Client, key: Key, stack: contextlib.ExitStack) -> tuple[Connection, Listing]:
    """Find the record, and a connection that can change it. On Consul only its own agent can."""
    found: list[tuple[Connection, Listing]] = []
    for endpoint in client.backend.endpoints:
        with contextlib.suppress(Unavailable):  # if all are down, `_why_not` raises the error
            connection = stack.enter_context(connect_to(client, endpoint))
            listing = connection.listings([key]).get(key)
            if listing and listing.record:
                found.append((connection, listing))
            if not isinstance(connection, AgentConnection):
                break
    if not found:
        raise _why_not(client, key)
    return max(
        found, key=lambda each: (each[1].alive, each[1].record and each[1].record.incarnation)
    )


def _why_not(client: Client, key: Key) -> Refused:
    records = ask(client, lambda connection: list(connection.inspect(key[0])))
    for found in records:
        if found.key == key[1] and found.agent:
            return Refused(
                f"{_describe(key)} belongs to the Consul agent on {found.agent}. Run this there, or"
                " name that agent in --url."
            )
        if key[1] in (found.key, found.instance and found.instance.id):
            return Refused(
                f"{_describe(key)} was registered by other software, which could undo a drain. Use"
                " that software, or on Consul `consul maint`."
            )
    if not records:
        hint = about_an_empty_service(client, key[0])
        return _Absent(f"the service {key[0]!r} has no record.{hint}")
    addressed = [each.key for each in records if each.instance and each.instance.address == key[1]]
    hint = f" That address has the id {addressed[0]!r}." if addressed else ""
    ids = (each.instance.id for each in records if each.instance)
    hint = hint or nearest(key[1], ids) or " `discovery list --all` shows the ids."
    return _Absent(f"there is no {_describe(key)}.{hint}")


def _apply(
    connection: Connection, key: Key, listing: Listing | None, order: Drain | None, timeout: float
) -> Listing:
    """Set or end the drain, and wait until the instance's process has confirmed it.

    A process that does not know of the change would undo it when it gets a new session.
    """
    deadline = time.monotonic() + timeout
    record = listing.record if listing else None
    registration = record and (record.incarnation, record.owner)
    while (
        listing
        and (record := listing.record)
        and (record.incarnation, record.owner) == registration
    ):
        done = bool(record.drain) == bool(order)
        if not done:
            connection.set_drain(listing, order)
        # A Consul agent takes a drain even when it has no server to pass it on to.
        elif record.acknowledged is not False and not (
            order and key[1] in _serving(connection, key[0])
        ):
            return listing
        if time.monotonic() > deadline:
            raise NotReady(
                f"the change was sent, but the process of {_describe(key)} has not confirmed it"
                f" within {timeout:g} s. It may be frozen or dead, and could undo the change."
                " `discovery list --all` shows the instance's state."
            )
        time.sleep(POLL)
        listing = connection.listings([key]).get(key)
    raise NotReady(f"{_describe(key)} was withdrawn or replaced before its process had confirmed")


def _serving(connection: Connection, name: str) -> set[str]:
    return {each.key for each in connection.inspect(name) if each.condition == "serving"}


def _describe(key: Key) -> str:
    return f"instance {key[1]!r} of {key[0]!r}"
