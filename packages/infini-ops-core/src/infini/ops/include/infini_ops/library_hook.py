"""A Hatch hook that compiles one kernel library, with the portable kernels beside this file.

An sdist carries this folder and the C header under `core/`, so it builds without infini-ops.
For `gpu/`, a vendor supplies `platform.h` and `blas.h`, with the names that NVIDIA's have.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PORTABLE = Path(__file__).resolve().parent
ABI_HEADER = PORTABLE.parent / "infini_ops_abi.h"
OPERANDS_HEADER = PORTABLE / "operands.h"
CXX_FLAGS = ("-O3", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall")


@dataclass(frozen=True)
class Toolchain:
    compiler: Sequence[str]
    flags: Callable[[Path], Sequence[str]]  # For one source.
    link_flags: Sequence[str]  # They follow the objects.
    includes: Sequence[Path] = ()  # A change in them recompiles nothing.


def _with_includes(source: Path, headers: dict[str, Path]) -> bytes:
    """Its text, and that of our headers which it reaches."""
    text = source.read_bytes()
    names = [name.decode() for name in re.findall(rb'^#include "(.+)"', text, re.MULTILINE)]
    return text + b"".join(_with_includes(headers[n], headers) for n in names if n in headers)


def compile_library(
    toolchain: Toolchain, folders: Sequence[Path], device_type: int, library: Path
) -> None:
    """From every source in `folders`. Objects stay beside `library`, named by their inputs."""
    version = subprocess.check_output([*toolchain.compiler, "--version"])
    files = [path for folder in folders for path in sorted(folder.iterdir())]
    headers = {path.name: path for path in (ABI_HEADER, *files)}
    headers["infini_ops/operands.h"] = OPERANDS_HEADER
    includes = [f"-I{folder}" for folder in (*folders, ABI_HEADER.parent, *toolchain.includes)]
    library.parent.mkdir(parents=True, exist_ok=True)

    def compile_source(source: Path) -> Path:
        flags = [*toolchain.flags(source), f"-DINFINI_OPS_DEVICE_TYPE={device_type}"]
        digest = hashlib.sha256(version + repr(flags).encode() + _with_includes(source, headers))
        target = library.with_name(f"{source.stem}.{digest.hexdigest()[:16]}.o")
        if not target.exists():
            for outdated in library.parent.glob(f"{source.stem}.*.o"):
                outdated.unlink()
            partial = target.with_suffix(".partial")
            command = [*toolchain.compiler, *flags, *includes, "-c", str(source)]
            subprocess.check_call([*command, "-o", partial])
            partial.rename(target)
        return target

    sources = [path for suffix in (".cu", ".cc") for path in files if path.suffix == suffix]
    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(compile_source, sources))
    link = [*toolchain.compiler, "-shared", *map(str, objects), *toolchain.link_flags]
    subprocess.check_call([*link, "-o", library])


class LibraryHook(BuildHookInterface[Any]):
    """Makes `lib<package>.so` from the project's `csrc/` and the `portable` folders."""

    package: str  # The import name.
    device_type: int  # DLPack's code.
    portable: tuple[str, ...] = ("host",)

    def toolchain(self) -> Toolchain | None:
        """`None` where there is no SDK: the wheel then has no library."""
        raise NotImplementedError

    def libraries(self) -> dict[str, Toolchain | None]:
        """By their paths in the package."""
        return {f"lib{self.package}.so": self.toolchain()}

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, folders = Path(self.root), [PORTABLE / name for name in self.portable]
        if self.target_name == "sdist":
            for path in (ABI_HEADER, OPERANDS_HEADER, PORTABLE / "library_hook.py", *folders):
                build_data["force_include"][str(path)] = f"core/{path.relative_to(PORTABLE.parent)}"
            return
        build = Path(os.environ.get("INFINI_OPS_BUILD_DIR") or root / "build")
        for name, toolchain in self.libraries().items():
            in_place = root / "src" / self.package / name
            if version == "editable":
                in_place.unlink(missing_ok=True)  # A running process may have it mapped.
            if toolchain is None:
                continue
            compile_library(toolchain, [root / "csrc", *folders], self.device_type, build / name)
            if version == "editable":
                in_place.parent.mkdir(exist_ok=True)
                shutil.copy(build / name, in_place)
            else:
                build_data["force_include"][str(build / name)] = f"{self.package}/{name}"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
