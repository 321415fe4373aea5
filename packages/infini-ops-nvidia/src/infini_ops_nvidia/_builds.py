"""The wheel's libraries, and the drivers and GPUs that each can run on."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

LIBRARY_PATH = Path(__file__).with_name("libinfini_ops_nvidia.so")
# Only a release has it.
_CUDA12_PATH = LIBRARY_PATH.parent / "cuda12" / LIBRARY_PATH.name
_PTX_MAJOR = 9

Capability = tuple[int, int]


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class Build(NamedTuple):
    path: Path
    cuda: int  # Its toolkit: 13000 for 13.0.
    code: Sequence[str]  # Architectures such as "90", and "ptx".

    def fits(self, driver: int) -> bool:
        return driver // 1000 >= self.cuda // 1000

    def why_not(self, driver: int, capability: Capability) -> str | None:
        major, minor = capability
        old = f"the NVIDIA driver supports CUDA {dotted(driver)}"
        if not self.fits(driver):
            return (
                f"{old}, but this wheel needs {self.cuda // 1000}.0; upgrade the driver, or build "
                "the wheel with an older toolkit"
            )
        if f"{major}0" in self.code:
            return None
        lacks = f"this wheel has no code for compute capability {major}.{minor}"
        if "ptx" not in self.code or major < _PTX_MAJOR:
            return f"{lacks}; build it again on this machine, with pip's `--no-cache-dir`"
        if driver < self.cuda:  # For PTX the minor version counts too.
            return f"{lacks}, and its PTX needs CUDA {dotted(self.cuda)}, but {old}; upgrade it"
        return None


def installed() -> Iterator[Build]:
    """Newest first. Each is opened only when it is reached."""
    for path in [LIBRARY_PATH, *filter(Path.exists, [_CUDA12_PATH])]:
        library = ctypes.CDLL(str(path))
        library.infini_ops_nvidia_code.restype = ctypes.c_char_p
        code = library.infini_ops_nvidia_code().decode().split("_")
        yield Build(path, library.infini_ops_nvidia_cuda_version(), code)


def for_driver(driver: int) -> Build:
    """The newest that fits it, or else the oldest."""
    for build in installed():
        if build.fits(driver):
            break
    return build
