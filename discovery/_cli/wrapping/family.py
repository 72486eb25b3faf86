"""Finds and signals the processes that a command has started, even in other process groups."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def groups_below(ancestor: int, sessions: Iterable[int]) -> set[int]:
    """Return the groups of `ancestor`'s descendants in these process sessions. Linux only."""
    wanted, children = set(sessions), dict[int, list[tuple[int, int]]]()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, group, session = path.read_bytes().rpartition(b")")[2].split()[:4]
            if int(session) in wanted:
                children.setdefault(int(parent), []).append((int(path.parent.name), int(group)))
    descendants = children.pop(ancestor, [])
    for pid, _ in descendants:
        descendants += children.pop(pid, [])
    return {group for _, group in descendants} - {0}


def signal_groups(groups: Iterable[int], number: int) -> bool:
    """Signal the process groups, and return whether any still exists. Signal 0 only checks."""
    is_left = False
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            with contextlib.suppress(PermissionError):  # the group exists, but is another user's
                os.killpg(group, number)
            is_left = True
    return is_left
