"""Compiles the kernel library, where `MACA_PATH` has the SDK."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
INCLUDES = (ROOT / "core", ROOT.parent / "infini-ops-core/src/infini/ops/include")
sys.path[:0] = [str(include / "infini_ops") for include in INCLUDES]
import library_hook  # noqa: E402


class MetaxBuildHook(library_hook.LibraryHook):
    # MetaX's torch exports its tensors as CUDA's.
    package, device_type, portable = "infini_ops_metax", 2, ("host", "gpu", "cuda_like")

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            super().initialize(version, build_data)
        except subprocess.CalledProcessError as error:  # The other slots need no library.
            self.app.display_warning(f"{error} Slot 0 is left out.")

    def toolchain(self) -> library_hook.Toolchain | None:
        if not os.environ.get("MACA_PATH"):
            return None
        sdk = Path(os.environ["MACA_PATH"])
        mxcc = sdk / "mxgpu_llvm/bin/mxcc"
        if not mxcc.is_file():
            raise RuntimeError(
                f"{mxcc} is missing; correct `MACA_PATH`, or unset it to skip slot 0"
            )
        return library_hook.Toolchain(
            [str(mxcc), f"--maca-path={sdk}"],
            lambda source: ["-x", "maca", *library_hook.CXX_FLAGS],
            [f"-L{sdk}/lib", "-lmcblas", "-lmcruntime"],
            [sdk / "include"],
        )
