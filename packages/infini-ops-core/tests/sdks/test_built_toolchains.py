"""The backends that `ci/toolchains` builds, against the stand-in SDKs in this folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vendor_cases import documented_operators

from infini.ops.plugin import Library
from support import run_python

HERE = Path(__file__).parent
ON_NVCC = ("corex", "musa", "musa-wide")


def library_of(name):
    module = "infini_ops_" + name.replace("-", "_")
    if name not in os.environ.get("BUILT_TOOLCHAINS", "").split():
        pytest.importorskip(module, reason="see `ci/toolchains`")
    return Path(__import__(module).__file__).with_name(f"lib{module}.so")


def operators_of(name):
    return {each.operator for each in Library(str(library_of(name))).implementations()}


@pytest.mark.parametrize("name", ON_NVCC)
def test_the_nvcc_build_loads(name):
    assert "layer_norm" in operators_of(name)


def test_the_hipcc_build_has_every_portable_kernel():
    assert operators_of("hip") == documented_operators("`--toolchain`", 0)


def test_hipcc_compiled_every_kernel_for_64_lanes():
    """Each kernel's metadata is MessagePack, in which a small integer is one byte."""
    sizes = [rest[0] for rest in library_of("hip").read_bytes().split(b".wavefront_size")[1:]]
    assert (set(sizes), len(sizes) > 100) == ({64}, True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_NVCC)
def test_the_nvcc_build_conforms(name):
    library_of(name)
    command = [sys.executable, HERE / "as_vendor.py", name, "check", "--backend", name, "--json"]
    reports = json.loads(subprocess.check_output(command))
    conforming = {report["operator"] for report in reports if report["conforms"]}
    assert conforming == documented_operators("`--toolchain`", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_NVCC)
def test_it_owns_the_device_and_has_slot_10(name):
    library_of(name)
    assert run_python(f"import as_vendor; as_vendor.show_slots({name!r})", path=[HERE]).stdout == (
        f"{name} 8 True True\n"
    )
