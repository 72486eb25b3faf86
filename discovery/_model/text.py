"""Showing what other people have written."""


def printable(text: str) -> str:
    """Escape what a terminal would act on. The text may come from any writer to the registry."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
