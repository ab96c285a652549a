import pathlib
import re

import pytest

PAGES = (pathlib.Path(__file__).parents[3] / "docs").glob("*.md")
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in sorted(PAGES)
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
]


def test_the_manual_has_examples():
    assert EXAMPLES


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_checks_itself(code):
    assert "assert " in code
    exec(code, {})
