"""Making text from outside the process safe to print and to log."""

import contextlib
import logging


def printable(text: str) -> str:
    """Escape control characters, so that text from the registry cannot manipulate a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_log_record(record: logging.LogRecord) -> bool:
    """A filter for the library's logger, so that no outside text can forge a line of the log."""
    with contextlib.suppress(Exception):  # logging itself reports a record that cannot be formatted
        if not (message := record.getMessage()).isprintable():
            record.msg, record.args = printable(message), ()
    return True
