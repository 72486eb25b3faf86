"""What integrations, test helpers and backends need beside the API. See docs/toolkit.md."""

from ._client import AppClient, Harness, check_instance, open_clients, register_server
from ._model import export as _export
from ._model import (
    join_address,
    parse_count,
    parse_flag,
    parse_seconds,
    parse_text,
    plain_fields,
    printable,
    read_text,
    split_address,
)
from ._registration import as_advertised
from ._threads import PerProcess, Process, at_fork

__all__ = [
    "AppClient",
    "Harness",
    "PerProcess",
    "Process",
    "as_advertised",
    "at_fork",
    "check_instance",
    "join_address",
    "open_clients",
    "parse_count",
    "parse_flag",
    "parse_seconds",
    "parse_text",
    "plain_fields",
    "printable",
    "read_text",
    "register_server",
    "split_address",
]
_export(__name__)
