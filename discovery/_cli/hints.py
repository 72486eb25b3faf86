"""Hints for a name that the registry does not have."""

import difflib
from collections.abc import Iterable

from discovery import Client, DiscoveryError


def nearest(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence to append to a message, or "" if no known word is close."""
    by_lower = {each.lower(): each for each in known if each != word}
    close = difflib.get_close_matches(word.lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(repr(by_lower[each]) for each in close)}?" if close else ""


def about_an_empty_service(client: Client, name: str) -> str:
    try:
        names = client.services()
    except DiscoveryError:  # the user may be allowed to read one service, but not to list all
        return ""
    if name.strip() in names:
        return " It has records that watchers leave out: see `discovery list --all`."
    return nearest(name.strip(), names)
