"""Compiles the dispatcher and the CPU kernels."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pybind11
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT / "src/infini/ops/include/infini_ops"))
import library_hook  # noqa: E402

BUILD = Path(os.environ.get("INFINI_OPS_BUILD_DIR") or ROOT / "build")
FLAGS = [
    "-O3",
    "-flto=auto",
    "-std=c++17",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-shared",
]
LINK_FLAGS = ["-fno-plt", "-ldl", "-pthread", "-s"]
CPU_FLAGS = [*library_hook.CXX_FLAGS, "-fno-tree-vectorize", "-ffp-contract=off", "-fno-math-errno"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# GCC 12 warns thousands of times of its own AVX-512 header.
AVX512_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
HOST = 1  # DLPack's code.


def compile_cpu_kernels(compiler: list[str], name: str, flags: list[str]) -> Path:
    """Each instruction set gets a library, so that no inline function is shared between them."""
    given = shlex.split(os.environ.get("CXXFLAGS", ""))
    toolchain = library_hook.Toolchain(
        compiler, lambda source: [*CPU_FLAGS, *flags, *given], [*given, *LINK_FLAGS]
    )
    library = BUILD / name / f"lib{name}.so"
    folders = [ROOT / "csrc/cpu", library_hook.PORTABLE / "host"]
    library_hook.compile_library(toolchain, folders, HOST, library)
    return library


class CoreBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if shutil.which(compiler[0]) is None:
            raise RuntimeError("Building infini-ops needs a C++17 compiler: install `g++`.")
        with ThreadPoolExecutor() as pool:
            dispatcher = pool.submit(self._compile_dispatcher, compiler)
            binaries = [compile_cpu_kernels(compiler, "cpu_portable", [])]
            if platform.machine() == "x86_64":
                binaries.append(compile_cpu_kernels(compiler, "cpu_avx2", AVX2_FLAGS))
                binaries.append(compile_cpu_kernels(compiler, "cpu_avx512", AVX512_FLAGS))
            binaries.append(dispatcher.result())
        for binary in binaries:
            if version == "editable":
                target = ROOT / "src/infini/ops" / binary.name
                target.unlink(missing_ok=True)  # A running process may have it mapped.
                shutil.copy(binary, target)
            else:
                build_data["force_include"][str(binary)] = f"infini/ops/{binary.name}"
        build_data["pure_python"] = False
        build_data["infer_tag"] = True

    def _compile_dispatcher(self, compiler: list[str]) -> Path:
        command = [*compiler, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        name: str = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
        csrc, include = ROOT / "csrc", ROOT / "src/infini/ops/include"
        inputs = hashlib.sha256(repr((command, name, pybind11.__version__)).encode())
        for path in sorted([library_hook.ABI_HEADER, *csrc.glob("*.*")]):
            inputs.update(path.read_bytes())
        build = BUILD / inputs.hexdigest()[:16]
        if (build / name).exists():
            return build / name
        build.mkdir(parents=True, exist_ok=True)
        includes = [csrc, include, pybind11.get_include(), sysconfig.get_path("include")]
        # As one unit, pybind11 is parsed once.
        unit = build / "unit.cc"
        unit.write_text("".join(f"#include <{path.name}>\n" for path in sorted(csrc.glob("*.cc"))))
        subprocess.check_call(
            [*command, *(f"-I{path}" for path in includes), unit, *LINK_FLAGS, "-o", build / name]
        )
        return build / name
