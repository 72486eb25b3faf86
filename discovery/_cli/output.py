"""Lines for people, or JSON Lines for programs."""

import base64
import datetime
import json
import math
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import click

from discovery import Change, Client, DiscoveryError, Instance, Member, State, Status
from discovery.toolkit import printable

_MARKS = {"added": ("+", "green"), "updated": ("~", "yellow"), "removed": ("-", "red")}
STATE_COLOURS = {State.LIVE: "green", State.STALE: "red"}


def describe(key: str, value: object) -> str:
    if isinstance(value, Member):
        role = {True: "leader", False: "follower", None: "role unknown"}[value.is_leader]
        health = {True: "healthy", False: "DOWN", None: "health unknown"}[value.healthy]
        urls = ",".join(value.urls or value.peer_urls)
        return f"{value.name or '(not started)'}  {urls}  {role}  {health}  id={key}"
    if not isinstance(value, Instance):
        assert isinstance(value, bytes)
        return f"{key} = {value.decode(errors='backslashreplace')}"
    words = [value.address]
    if key != value.address:
        words.append(f"id={key}")
    if value.weight != 1:
        words.append(f"weight={value.weight}")
    if value.tags:
        words.append(f"tags={','.join(value.tags)}")
    words += [f"port.{name}={port}" for name, port in sorted(value.ports.items())]
    words += [f"meta.{name}={text}" for name, text in sorted(value.meta.items())]
    if value.draining:
        words.append("draining")
    return "  ".join(words)


def as_json(key: str, value: Any) -> dict[str, object]:
    if not isinstance(value, bytes):
        return {"key": key, "value": attrs.asdict(value)}
    try:
        return {"key": key, "value": value.decode()}
    except UnicodeDecodeError:
        return {"key": key, "value_base64": base64.b64encode(value).decode()}


class Output:
    def __init__(self, as_json: bool) -> None:
        self._json = as_json
        self._lock = threading.Lock()
        self._labels: Mapping[str, object] = {}

    def for_each(self, client: Client, parts: list[Client], act: Callable[[Client], None]) -> None:
        """Call `act` for each registry, under its name if there are several. Raise errors last."""
        if len(client.backends) == 1:
            act(client)
            return
        failures = []
        for part in parts:
            self._labels = {"registry": (name := part.backend.identity())}
            if not self._json:
                self.line(f"== {name}", {}, "cyan")
            try:
                act(part)
            except DiscoveryError as error:
                failures.append(f"{name}: {error}")
        if failures:
            raise DiscoveryError(" ".join(failures))

    def line(self, text: str, fields: Mapping[str, object], colour: str | None = None) -> None:
        if self._json:
            text = json.dumps({**self._labels, **fields})
        elif colour and not os.environ.get("NO_COLOR"):
            text = click.style(printable(text), fg=colour)  # click.echo strips colour in a pipe
        else:
            text = printable(text)
        with self._lock:
            click.echo(text)

    def note(self, text: str) -> None:
        """Print a remark for people. It goes to standard error, so that programs do not read it."""
        click.echo(printable(text), err=True)

    def event(self, event: str, text: str, colour: str | None = None, **fields: object) -> None:
        time = datetime.datetime.now().astimezone()
        stamp = time.isoformat(timespec="milliseconds")
        self.line(f"{time:%H:%M:%S}  {text}", {"time": stamp, "event": event, **fields}, colour)

    def entry(self, key: str, value: object) -> None:
        self.line(describe(key, value), as_json(key, value))

    def change(self, change: Change[Any]) -> None:
        revision = change.snapshot.revision
        for event, (mark, colour) in _MARKS.items():
            for key, value in sorted(getattr(change, event).items()):
                text = f"{mark} {describe(key, value)}"
                self.event(event, text, colour, revision=revision, **as_json(key, value))
        if not change.snapshot:
            self.event("empty", "(empty)", revision=revision)

    def status(self, status: Status) -> None:
        text = status.state.name
        if status.state is State.LIVE:
            text += f" from {status.endpoint}"
            if status.shared:
                text += " through the relay"
        elif status.last_error:
            text += f": {status.last_error}"
        self.event(
            "state",
            text,
            STATE_COLOURS.get(status.state, "yellow"),
            state=status.state.value,
            age=None if status.age == math.inf else round(status.age, 3),
            endpoint=status.endpoint,
            error=status.last_error and str(status.last_error),
        )
