"""Compiles the aclnn library. CANN is not needed: it is loaded at run time."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parent
INCLUDES = (ROOT / "core", ROOT.parent / "infini-ops-core/src/infini/ops/include")
sys.path[:0] = [str(include / "infini_ops") for include in INCLUDES]
import library_hook  # noqa: E402

DLPACK_EXTENSION_DEVICE = 12


class AscendBuildHook(library_hook.LibraryHook):
    package, device_type = "infini_ops_ascend", DLPACK_EXTENSION_DEVICE

    def toolchain(self) -> library_hook.Toolchain:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        return library_hook.Toolchain(compiler, lambda _: library_hook.CXX_FLAGS, ["-ldl", "-s"])
