"""Saying what to install when an integration's library is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(package: str, *, is_extra: bool = False) -> Iterator[None]:
    """Wrap the imports of `package`, so that the error says how to install it if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"pip install {package}"
        if is_extra:
            remedy = (
                f"install discovery-watch with its {package!r} extra, from where you got it."
                f' In a checkout that is pip install ".[{package}]"'
            )
        raise ModuleNotFoundError(
            f"{error}. This integration needs {package}: {remedy}.", name=error.name
        ) from None
