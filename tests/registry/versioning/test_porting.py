"""The porting table names only what exists."""

import operator
import re

import nnplug
from nnplug.versioning.dump import dump
from support.pages import DOCS


def test_each_row_has_a_counterpart_that_exists_or_a_reason_for_none():
    lines = (DOCS / "porting.md").read_text().splitlines()
    rows = [line.split("|")[2:4] for line in lines if re.match(r"\| (?!Arm NN \|)", line)]
    symbols = dump().symbols
    assert len(rows) > 60
    for here, notes in rows:
        names = re.findall(r"`([^`]+)`", here)
        assert names or (here.strip() == "none" and notes.strip())
        for name in names:
            if name.startswith("nnplug."):
                assert name.split(".")[1] in nnplug.__all__
                operator.attrgetter(name.removeprefix("nnplug."))(nnplug)
            else:
                assert name in symbols
