"""Compiles the kernel against the installed infini-ops, so build with `--no-build-isolation`."""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

from infini.ops import plugin


class KernelHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        build, library = root / "build", root / "build/libacme.so"
        build.mkdir(exist_ok=True)
        module = runpy.run_path(str(root / "src/infini_ops_acme/__init__.py"))
        (build / "acme_operands.h").write_text(plugin.operand_header(module["softcap"]))
        flags = ["-O3", "-shared", "-fPIC", f"-I{plugin.get_include()}", f"-I{build}"]
        compiler = os.environ.get("CC", "cc")
        subprocess.check_call([compiler, *flags, root / "csrc/softcap.c", "-lm", "-o", library])
        build_data["force_include"][str(library)] = "infini_ops_acme/libacme.so"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
