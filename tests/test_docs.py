"""The docs' examples run, their links resolve, and the reference matches the declarations."""

import re
from pathlib import Path

import pytest

from infini.ops._operators import DECLARATIONS
from infini.ops.tuning import _format
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page):
    assert run_python("\n".join(blocks(page, "python"))).stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_operator_as_declared():
    text = "".join(page.read_text() for page in PAGES)
    assert [d.usage for d in DECLARATIONS.values() if f"| `{d.usage}` |" not in text] == []


def test_the_tuning_file_example_loads():
    (example,) = blocks(ROOT / "docs/tuning.md", "json")
    (entry,) = _format.loads(example.encode()).values()
    assert [outcome.backend for outcome in entry.ranking] == ["acme", "torch"]
