import re
from pathlib import Path

import nnplug_spec as spec

PAGES = Path(__file__).parents[2] / "docs" / "reference"


def test_each_name_of_the_contract_stands_once_in_the_reference():
    text = "".join(page.read_text() for page in PAGES.glob("*.md"))
    listed = re.findall(r"^::: nnplug_spec\.(\w+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(spec.__all__)
