"""What the commands share: options, logging and exit statuses."""

import logging
import signal
import sys
from typing import Any

import click

from discovery import ConfigError, DiscoveryError
from discovery.toolkit import parse_seconds, printable


class Seconds(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> float | None:
        if value == "" and param:  # an unset shell variable gives "": use the default
            value = param.to_info_dict()["default"]
            if not isinstance(value, int | float):
                return None
        return parse_seconds(param.opts[0] if param else "a duration", value)


url_option = click.option(
    "--url",
    metavar="URL",
    multiple=True,
    callback=lambda context, option, urls: " ".join(urls) or None,
    help="The registry's URL, such as etcd://host:2379. Repeat the option to use several"
    " registries, and write fallback=URL for one that is only a standby. Default: $DISCOVERY_URL.",
)
ttl_option = click.option(
    "--ttl",
    type=Seconds(),
    help="How long after the last contact with the registry a watch counts as stale, and a"
    " registration or a lock expires. Default: 10.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print each line as JSON.")
timeout_option = click.option(
    "--timeout",
    type=Seconds(),
    default=5,
    show_default=True,
    help="How long to wait for the registry to answer.",
)


class _Escaping(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"discovery: {printable(record.getMessage())}"


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping())
    logging.basicConfig(level=level, handlers=[handler], force=True)


class Commands(click.Group):
    """The command group. It exits with 2 for bad usage, 1 for other errors, 128 + n on signal n."""

    def invoke(self, ctx: click.Context) -> Any:
        log_to_stderr(logging.ERROR)
        # An ignored SIGTERM stays ignored, because a wrapped command must inherit that setting.
        if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except DiscoveryError as error:
            failure = click.ClickException(printable(str(error)))
            failure.exit_code = 2 if isinstance(error, ConfigError) else 1  # type: ignore[misc,unused-ignore]
            raise failure from None
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
