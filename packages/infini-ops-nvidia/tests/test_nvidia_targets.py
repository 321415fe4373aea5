"""Which GPUs a build compiles for."""

import os
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("hatchling")

CUDA_13 = [75, 80, 86, 89, 90, 100, 103, 110, 120]
AMPERE = "-gencode=arch=compute_80,code=sm_80"


def later(*codes):
    return f"-gencode=arch=compute_90,code=[{','.join(codes)},compute_90]"


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    hook = runpy.run_path(str(Path(__file__).parents[1] / "hatch_build.py"))

    def on_a_machine_with(listing, known=CUDA_13):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return hook["targets"](hook["architectures"](known), with_ptx=True)

    return on_a_machine_with


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("No devices were found\n", [AMPERE, later("sm_90")]),
        ("7.5\n", [AMPERE, later("sm_90")]),
        ("8.9\n8.6\n", [AMPERE]),
        ("9.0\n9.0\n", [later("sm_90")]),
        ("12.1\n8.0\n10.3\n", [AMPERE, later("sm_100", "sm_120")]),
        ("14.0\n", [later("sm_90")]),
    ],
)
def test_it_keeps_to_the_gpus_that_it_finds(flags, listing, expected):
    assert flags(listing) == expected


def test_they_can_be_named(flags, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_CUDA_ARCHS", "120 80 90 100")
    assert flags("8.0\n") == [AMPERE, later("sm_90", "sm_100", "sm_120")]
    with pytest.raises(RuntimeError, match=r"takes some of: 80 90$"):
        flags("", known=[75, 80, 86, 90])
