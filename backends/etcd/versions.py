"""What an operator should know about an etcd release."""

import re

# Each known bug, and the first patch release of each series that is free of it.
_FAULTS = {
    "A quorum read can, rarely, be stale after a pause or a change of leader, and so can a"
    " freshness proof.": ((3, 4, 42), (3, 5, 28), (3, 6, 9)),
    "A watch that resumes at a compaction can lose a delete. This client avoids that, but others"
    " may not.": ((3, 4, 36), (3, 5, 18)),
}


def caveats(version: str) -> str | None:
    running = tuple(map(int, re.findall(r"\d+", version)[:3]))
    due = {
        fault: fix
        for fault, fixes in _FAULTS.items()
        for fix in fixes
        if running < fix and (running[:2] == fix[:2] or fix == fixes[0])
    }
    if not due:
        return None
    return f"{' '.join(due)} Upgrade to {'.'.join(map(str, max(due.values())))} or later."
