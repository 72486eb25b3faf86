"""Showing what other people have written."""

import contextlib
import logging


def printable(text: str) -> str:
    """Escape what a terminal would act on. The text may come from any writer to the registry."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_log_record(record: logging.LogRecord) -> bool:
    """A filter for the library's logger, so that no outside text can forge a line of the log."""
    with contextlib.suppress(Exception):  # logging itself reports a record that cannot be formatted
        if not (message := record.getMessage()).isprintable():
            record.msg, record.args = printable(message), ()
    return True
