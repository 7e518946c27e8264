"""The manual's snippets run. A block marked `py` needs more than this stack, and is only parsed."""

import ast
import re
from pathlib import Path

import pytest

import rwrl_data as rd

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "snippet"}
    for language, code in re.findall(r"^```(python|py)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(code, names) if language == "python" else ast.parse(code)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in rd.__all__ if f"`{name}`" not in text] == []
