"""`discovery register`."""

import logging
import sys

import click

from discovery import Check, Client, ConfigError, Instance
from discovery.backend import Record
from discovery.toolkit import split_address

from .options import Seconds, log_to_stderr, ttl_option, url_option
from .supervise import Supervisor

log = logging.getLogger("discovery")

DRAIN = 2.0


@click.command()
@click.argument("name")
@click.argument("address", metavar="HOST:PORT")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@url_option
@ttl_option
@click.option(
    "--check",
    metavar="URL",
    help="An http://, https:// or tcp:// URL, or 'none'. Default: connect to HOST:PORT.",
)
@click.option(
    "--drain",
    type=Seconds(),
    help=f"The wait between withdrawing and stopping. Default: {DRAIN:g} with a command, else 0.",
)
@click.option("--id", help="The instance's id. Default: HOST:PORT.")
@click.option("--tag", "tags", multiple=True, help="May be repeated.")
@click.option("--meta", multiple=True, metavar="KEY=VALUE", help="May be repeated.")
@click.option("--weight", type=int, default=1, show_default=True, help="Its share of requests.")
def register(
    name: str,
    address: str,
    command: tuple[str, ...],
    url: str | None,
    ttl: float | None,
    check: str | None,
    drain: float | None,
    id: str | None,
    tags: tuple[str, ...],
    meta: tuple[str, ...],
    weight: int,
) -> None:
    """Keep HOST:PORT registered under NAME while its check passes.

    With a COMMAND, run it too. SIGTERM or SIGINT withdraws the instance, waits for --drain, and
    is then passed on. Other signals are passed on at once. The exit status is the command's.
    """
    log_to_stderr(logging.INFO)
    plain = Instance(name, *split_address(address))
    instance = Instance(
        name,
        plain.host,
        plain.port,
        id=plain.id if id is None else id,
        tags=tags,
        meta=dict(map(_pair, meta)),
        weight=weight,
    )
    health_check = _check(check or f"tcp://{instance.address}")
    with Client(url, ttl=ttl) as client:
        client.backend.check(Record(instance, 0))  # bad input must not start the command
        if client.backend.settings.url.backend == "memory":
            log.warning("memory:// ends with this process, and no other can see what it holds")
        supervisor = Supervisor(command)  # forks, so it comes before the first thread
        registration = client.register(instance, health_check)
        default = DRAIN if command else 0.0
        status = supervisor.run(registration.close, default if drain is None else drain)
    sys.exit(status)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise ConfigError(f"--meta takes KEY=VALUE, not {text!r}")
    return key, value


def _check(url: str) -> Check | None:
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "none":
        return None
    return Check.tcp(rest.rstrip("/")) if scheme.lower() == "tcp" else Check.http(url)
