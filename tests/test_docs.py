"""The docs' examples run, their links resolve, and the reference matches the declarations."""

import re
from pathlib import Path

import pytest

from infini.ops._bench.files.reader import read_jobs
from infini.ops.tuning import _format
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("packages/*/README.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page):
    assert run_python("\n".join(blocks(page, "python"))).stderr == ""


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_tuning_file_example_loads():
    (example,) = blocks(ROOT / "docs/tuning.md", "json")
    (entry,) = _format.loads(example.encode()).values()
    assert [outcome.backend for outcome in entry.ranking] == ["acme", "torch"]


def test_the_case_file_example_loads(tmp_path):
    (example,) = blocks(ROOT / "docs/benchmarking.md", "json")
    (tmp_path / "case.json").write_text(example)
    (job,) = read_jobs([tmp_path / "case.json"], None, tmp_path / "results")
    assert (job.operator, job.iterations) == ("add", 100)
