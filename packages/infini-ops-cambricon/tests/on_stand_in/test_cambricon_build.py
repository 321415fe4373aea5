"""Building against other releases of the SDK."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from infini.ops.plugin import get_include

PACKAGE = Path(__file__).parents[2]
# What CNNL 1 calls them.
OLDER_NAMES = {
    "CNNL_MAJOR 2": "CNNL_MAJOR 1",
    r"cnnl(Create|Destroy)MatMulDescriptor\b": r"cnnlMatMulDesc\1",
    r"cnnl(Create|Destroy)MatMulAlgo\b": r"cnnlMatMulAlgo\1",
    "cnnlGetBatchMatMulEx": "cnnlGetBatchMatMul",
    "cnnlBatchMatMulEx": "cnnlBatchMatMulBCast_v2",
}


def test_the_products_compile_with_the_names_of_cnnl_1(tmp_path):
    shutil.copytree(PACKAGE / "tests/stand_in/neuware/include", tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "cnnl.h").read_text()
    for newer, older in OLDER_NAMES.items():
        text, count = re.subn(newer, older, text)
        assert count
    (tmp_path / "cnnl.h").write_text(text)
    folders = (tmp_path, get_include(), f"{get_include()}/infini_ops/host")
    flags = ["-std=c++17", "-fsyntax-only", "-Werror", *(f"-I{folder}" for folder in folders)]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, PACKAGE / "csrc/product.cc"], check=True)


def test_a_failed_build_of_slot_0_leaves_slot_1(tmp_path):
    changes = {"CXXFLAGS": "--no-such-flag", "INFINI_OPS_BUILD_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    built = subprocess.run(
        command, cwd=PACKAGE, env=os.environ | changes, capture_output=True, text=True, check=True
    )
    assert all(words in built.stderr for words in ("--no-such-flag", "Slot 0 is left out"))
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "infini_ops_cambricon/_fused/attention.py" in names
    assert not [name for name in names if name.endswith(".so")]
