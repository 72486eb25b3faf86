"""The file in which gunicorn's masters keep an operator's drains through a reload."""

import os

import pytest

from discovery.backend import Drain
from discovery.contrib._drains import Drains


@pytest.mark.parametrize(
    "line",
    [
        b'[2, "web", null]',
        b'[2, "api", ["ann", "upgrade", "a new field"]]',
        b'[2, "web", null, "a new field"]',
        b'[1, "web", nu',
    ],
)
def test_a_line_of_a_later_release_or_a_cut_one_changes_no_drain(tmp_path, line):
    with (tmp_path / "drains").open("a+b") as file:
        writer, drain = Drains(file.fileno()), Drain("ops", "disk")
        writer["web"] = drain
        os.write(file.fileno(), line)
        writer["admin"] = drain
        assert dict(Drains(file.fileno())) == {"web": drain, "admin": drain}
