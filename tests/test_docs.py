"""The manual's snippets run. A block marked `py` needs more than this stack, and is only parsed."""

import ast
import re
from pathlib import Path

import pytest

import rwrl_data as rd
from rwrl_data.environments.domains import DOMAINS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "snippet"}
    for language, code in re.findall(r"^```(python|py)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(code, names) if language == "python" else ast.parse(code)


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link, anchor))
    assert broken == []


def test_the_manual_has_every_perturbations_range():
    text = (ROOT / "docs/reference/environments.md").read_text()
    for domain in DOMAINS.values():
        for name, parameter in domain.parameters.items():
            numbers = " | ".join(f"{x:g}" for x in parameter[:4])
            assert f"| `{domain.name}` | `{name}` | {numbers} |" in text


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in rd.__all__ if f"`{name}`" not in text] == []
