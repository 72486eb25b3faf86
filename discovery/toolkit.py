"""What integrations, test helpers and backends need beside the API. See docs/toolkit.md."""

from ._client import Harness, open_clients
from ._model import export as _export
from ._model import join_address, parse_count, parse_flag, parse_seconds, split_address
from ._threads import PerProcess, Process, at_fork

__all__ = [
    "Harness",
    "PerProcess",
    "Process",
    "at_fork",
    "join_address",
    "open_clients",
    "parse_count",
    "parse_flag",
    "parse_seconds",
    "split_address",
]
_export(__name__)
