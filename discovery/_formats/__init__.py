"""Records as registries store them: this library's format, other software's, and their paths."""

from .inspection import Inspection
from .layout import Layout
from .records import Drain, Key, Malformed, Record, as_offered, covers, decode_record, encode_record

__all__ = [
    "Drain",
    "Inspection",
    "Key",
    "Layout",
    "Malformed",
    "Record",
    "as_offered",
    "covers",
    "decode_record",
    "encode_record",
]
