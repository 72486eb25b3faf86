"""Keys as an application's settings: changing them safely, and following them as one value."""

from .config import Config, ConfigWatch, check_prefixes
from .writes import to_bytes, update, write

__all__ = ["Config", "ConfigWatch", "check_prefixes", "to_bytes", "update", "write"]
