"""`discovery watch` and `discovery list`."""

import threading
import time
from collections.abc import Callable
from typing import Any

import click

from discovery import Client, StaleSnapshot, State, Status, Watcher

from .hints import about_an_empty_service
from .options import Seconds, json_option, timeout_option, ttl_option, url_option
from .output import Output
from .services import show_all

POLL = 0.1

service_argument = click.argument("service", required=False)
prefix_option = click.option("--prefix", help="Show the keys under this prefix, not a service.")
fail_after_option = click.option(
    "--fail-after", type=Seconds(), help="Exit with 1 after this long without current data."
)


@click.command()
@service_argument
@prefix_option
@url_option
@ttl_option
@json_option
@fail_after_option
def watch(
    service: str | None,
    prefix: str | None,
    url: str | None,
    ttl: float | None,
    as_json: bool,
    fail_after: float | None,
) -> None:
    """Print the instances of SERVICE, and then each change.

    An instance is marked + when added, ~ when updated and - when removed. The watch's state is
    printed too: LIVE while the data is proven current, and STALE when it may be out of date.
    """
    choose = _target(service, prefix)
    with Client(url, ttl=ttl) as client:
        follow(choose(client), Output(as_json), fail_after, _hint(client, service))


@click.command("list")
@service_argument
@prefix_option
@click.option("--all", "everything", is_flag=True, help="Show failing and unreadable records too.")
@url_option
@json_option
@timeout_option
def list_(
    service: str | None,
    prefix: str | None,
    everything: bool,
    url: str | None,
    as_json: bool,
    timeout: float,
) -> None:
    """Print the current instances of the service named SERVICE."""
    choose = _target(service, prefix)
    if everything and service is not None:
        ttl = max(0.1, 3 * timeout)  # a request times out after a third of `ttl`
        with Client(url, share=False, ttl=ttl) as client:
            show_all(client, service, Output(as_json))
        return
    with Client(url, share=False) as client:  # one read is not worth a relay
        show(choose(client), Output(as_json), timeout, _hint(client, service))


def _hint(client: Client, service: str | None) -> Callable[[], str]:
    return lambda: "" if service is None else about_an_empty_service(client, service)


def _target(service: str | None, prefix: str | None) -> Callable[[Client], Watcher[Any]]:
    if service is not None and prefix is None:
        return lambda client: client.watch_service(service)
    if prefix is not None and service is None:
        return lambda client: client.watch_prefix(prefix)
    raise click.UsageError("Give either a SERVICE or --prefix.")


def _reason(status: Status) -> object:
    return status.last_error or "the registry has not answered yet"


def show(
    watcher: Watcher[Any], output: Output, timeout: float, hint: Callable[[], str] = str
) -> None:
    watcher.wait_ready(timeout)
    snapshot = watcher.snapshot()
    for key, value in snapshot.items():
        output.entry(key, value)
    if skipped := watcher.status.skipped:
        output.note(f"(malformed records left out: {skipped})")
    elif not snapshot:
        output.note("(empty)" + hint())
    if (status := watcher.status).state is not State.LIVE:
        raise StaleSnapshot(f"this may be out of date: {_reason(status)}")


def follow(
    watcher: Watcher[Any], output: Output, fail_after: float | None, hint: Callable[[], str] = str
) -> None:
    hung_up, in_order = threading.Event(), threading.Lock()

    def printing(method: Callable[[Any], None]) -> Callable[[Any], None]:
        def listener(news: Any) -> None:
            try:
                with in_order:
                    method(news)
            except OSError:
                hung_up.set()

        return listener

    with (
        watcher.subscribe_state(printing(output.status)),
        watcher.subscribe(printing(output.change)),
    ):
        live_at, explained, hinted = time.monotonic(), False, False
        while not hung_up.wait(POLL):
            status = watcher.status
            if status.state is State.LIVE:
                if not (hinted or status.entries) and (text := hint().strip()):
                    output.note(text)
                live_at, hinted = time.monotonic(), True
            elif fail_after is not None and time.monotonic() - live_at >= fail_after:
                raise StaleSnapshot(f"not live for {fail_after:g} s: {_reason(status)}")
            elif status.state is State.STARTING and status.last_error and not explained:
                with in_order:  # a listener may have printed LIVE since the status was read
                    if watcher.status.state is State.STARTING:
                        output.status(status)
                explained = True
    raise BrokenPipeError(32, "nobody reads the output")  # click exits quietly on this error
