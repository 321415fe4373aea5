"""Packages that are built away from this repository, against the installed core."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_cli, run_python

EXAMPLE = Path(__file__).parents[1] / "examples/infini-ops-acme"


def test_the_example_builds_installs_conforms_and_serves(tmp_path):
    pytest.importorskip("hatchling")
    package, site = shutil.copytree(EXAMPLE, tmp_path / "acme"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, package], check=True)
    reports = json.loads(run_cli("check", "--backend", "acme", "--json", path=[site]).stdout)
    found = [(r["operator"], r["index"], r["conforms"], r["passed"] > 0) for r in reports]
    assert found == [("acme::softcap", slot, True, True) for slot in (8, 21)]
    code = """
        import torch, infini.ops as ops
        from infini_ops_acme import softcap

        x = 9 * torch.randn(16)
        assert list(ops.explain(softcap, x).timings) == [8, 21]
        y = softcap(x, 5, config=ops.Config(implementation_index=21, strict=True))
        torch.testing.assert_close(y, 5 * torch.tanh(x / 5))
    """
    run_python(code, path=[site])


def test_the_example_is_the_one_in_the_docs():
    source = (EXAMPLE / "src/infini_ops_acme/__init__.py").read_text()
    page = (EXAMPLE.parents[1] / "docs/declaring.md").read_text()
    assert source[source.index("@ops.declare") : source.index("\n\n\n@hookimpl")] in page
