"""The manual whose examples are run. `make test-upgrade` names the last release's in $MANUAL."""

import os
import re
from pathlib import Path

ROOT = Path(os.environ.get("MANUAL") or Path(__file__).parents[2])
EXAMPLES = ROOT / "docs" / "examples"


def example(page, title):
    """The code of the block with this title."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf'^```python title="{title}"\n(.*?)^```', text, re.S | re.M)[1]
