"""A function in a fresh process."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection


@contextlib.contextmanager
def spawned(serve: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """`serve` gets the other end of the pipe, and the arguments. It is killed after the block."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=[theirs, *arguments], daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
