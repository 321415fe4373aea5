"""Compiles slot 0 where `NEUWARE_HOME` has the SDK. No MLU is needed."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
INCLUDES = (ROOT / "core", ROOT.parent / "infini-ops-core/src/infini/ops/include")
sys.path[:0] = [str(include / "infini_ops") for include in INCLUDES]
import library_hook  # noqa: E402

SDK_FILES = ("include/cnnl.h", "include/cnrt.h", "lib64/libcnnl.so", "lib64/libcnrt.so")


class CambriconBuildHook(library_hook.LibraryHook):
    package, device_type = "infini_ops_cambricon", 12

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            super().initialize(version, build_data)
        except subprocess.CalledProcessError as error:  # The other slots need no library.
            self.app.display_warning(f"{error} Slot 0 is left out.")

    def toolchain(self) -> library_hook.Toolchain | None:
        if not os.environ.get("NEUWARE_HOME"):
            return None
        home = Path(os.environ["NEUWARE_HOME"]).resolve()
        if missing := [name for name in SDK_FILES if not (home / name).exists()]:
            self.app.display_warning(f"{home} lacks {', '.join(missing)}: slot 0 is left out.")
            return None
        flags = [*library_hook.CXX_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        # No run path: it must use the SDK that `torch_mlu` has loaded.
        link = [f"-L{home / 'lib64'}", "-lcnnl", "-lcnrt", "-pthread", "-Wl,--no-undefined,-s"]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        return library_hook.Toolchain(compiler, lambda _: flags, link, [home / "include"])
