"""Taking over the one clock that the library reads. It lets no sleeping thread wake sooner."""

import contextlib

from discovery._threads import now


@contextlib.contextmanager
def time_from(read):
    """Modules import the clock by name, so the object itself is pointed elsewhere."""
    real = now.__reduce__()[2]
    now.__setstate__((read, (), {}, None))
    try:
        yield
    finally:
        now.__setstate__(real)
