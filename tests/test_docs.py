"""Every page's examples run, with their assertions."""

import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text("utf-8")
]
matplotlib.use("Agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), str(page), "exec"), {})
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()
