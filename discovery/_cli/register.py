"""`discovery register`."""

import logging
import os
import re
import socket
from typing import Any

import click

from discovery import Check, Client, ConfigError, Instance
from discovery.toolkit import check_instance, parse_text, split_address

from .options import Seconds, json_option, log_to_stderr, ttl_option, url_option
from .output import Output
from .wrapping import Supervisor, WrappingCommand

log = logging.getLogger("discovery")

DRAIN = 2.0


@click.command(cls=WrappingCommand)
@click.argument("name")
@click.argument("address", metavar="[HOST]:PORT")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@url_option
@ttl_option
@click.option(
    "--check",
    metavar="URL",
    help="The health check: an http:// or https:// URL to fetch, a tcp:// URL to connect to, or"
    " 'none'. Default: connect to HOST:PORT.",
)
@click.option(
    "--drain",
    type=Seconds(),
    help="How long to wait between withdrawing the instance and stopping, so that callers can move"
    f" away. Default: {DRAIN:g} with a COMMAND, else 0.",
)
@click.option("--id", help="The instance's id, unique within its service. Default: HOST:PORT.")
@click.option("--tag", "tags", multiple=True, help="A tag for the instance. May be repeated.")
@click.option(
    "--meta", multiple=True, metavar="KEY=VALUE", help="Metadata for the instance. May be repeated."
)
@click.option(
    "--port",
    "ports",
    multiple=True,
    metavar="NAME=PORT",
    help="A further, named port of the instance, such as grpc=9000. May be repeated.",
)
@click.option(
    "--advertise", help="Without a HOST: the address to register, or its interface or network."
)
@json_option
@click.option(
    "--weight", type=int, default=1, show_default=True, help="The instance's share of the requests."
)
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
    ports: tuple[str, ...],
    advertise: str | None,
    as_json: bool,
) -> None:
    """Register HOST:PORT as an instance of the service NAME.

    The instance stays registered while this program runs and the health check passes. Without a
    HOST, this host's own address is registered.

    COMMAND, if given, is the server to run. On SIGTERM or SIGINT the instance is withdrawn, and
    COMMAND gets the signal --drain seconds later. It gets other signals at once. The exit status is
    COMMAND's own.
    """
    log_to_stderr(logging.WARNING if command and not os.isatty(2) else logging.INFO)
    address = parse_text("the address", address)
    if re.fullmatch(":[0-9]*", address):
        address = "0.0.0.0" + address
    plain = Instance(name, *split_address(address))
    given = Instance(
        name,
        plain.host,
        plain.port,
        id=id or plain.id,
        tags=[tag for tag in tags if tag],
        meta=_pairs("--meta", "KEY=VALUE", meta),
        weight=weight,
        ports=_pairs("--port", "NAME=PORT", ports),
    )
    with Client(url, ttl=ttl, advertise=advertise) as client:
        instance = check_instance(client, given)  # bad input must not start the command
        health_check = _check(check or f"tcp://{_address_to_check(given, instance)}")
        if client.backend.settings.url.backend == "memory":
            log.warning("no other process can see an instance that is registered on memory://")
        if as_json:
            Output(as_json).entry(instance.id, instance)
        supervisor = Supervisor(command, {})
        registration = client.register(given, health_check)
        default = DRAIN if command else 0.0
        supervisor.run(withdraw=registration.close, drain=default if drain is None else drain)
    supervisor.exit()


def _pairs(option: str, form: str, texts: tuple[str, ...]) -> dict[str, Any]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key:
            raise ConfigError(f"{option} takes {form}, not {text!r}")
        pairs[key] = value
    return pairs


def _address_to_check(given: Instance, advertised: Instance) -> str:
    """Return the advertised address, or localhost if that address is only forwarded to here."""
    if given.host != advertised.host:
        family = socket.AF_INET6 if ":" in advertised.host else socket.AF_INET
        try:
            with socket.socket(family) as sock:
                sock.bind((advertised.host, 0))
        except OSError:
            return f"localhost:{given.port}"
    return advertised.address


def _check(url: str) -> Check | None:
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "none":
        return None
    return Check.tcp(rest.rstrip("/")) if scheme.lower() == "tcp" else Check.http(url)
