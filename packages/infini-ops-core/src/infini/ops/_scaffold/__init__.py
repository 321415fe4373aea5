"""Writes a new backend's package from the templates in this folder."""

from __future__ import annotations

import re
import string
from pathlib import Path

from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import get_include

# Device types whose runtime is CUDA's under their own name.
GPU_COMPILERS = {"cuda": "nvcc -x cu -Xcompiler=-fPIC", "musa": "mcc -x musa -fPIC -lmusart"}
_HOST_COMPILER = "c++ -fPIC"
_RESERVED = ("core", "ninetoothed")


def _validate(name: str, device_type: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise ArgumentValueError(
            f"the name `{name}` must be lower-case letters and digits, such as `acme` or `acme-x1`"
        )
    if name in (*_RESERVED, *(plugin.name for plugin in REGISTRY.plugins())):
        raise ArgumentValueError(f"the name `{name}` is taken; see `infini-ops list-backends`")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", device_type):
        raise ArgumentValueError(
            f"`--device-type` must be a torch device type such as `cuda`, not `{device_type}`"
        )


def write_package(name: str, device_type: str, parent: Path) -> Path:
    """Returns its folder, which must not exist yet."""
    _validate(name, device_type)
    module = "infini_ops_" + name.replace("-", "_")
    compiler = GPU_COMPILERS.get(device_type, _HOST_COMPILER)
    templates = {
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        "hatch_build.py": "hatch_build.py",
        "csrc/library.cc": "library.cc",
        "csrc/add.h": "add_on_gpu.h" if device_type in GPU_COMPILERS else "add_on_host.h",
        f"src/{module}/__init__.py": "backend.py",
        "tests/test_conformance.py": "conformance.py",
    }
    fields = {"name": name, "module": module, "device_type": device_type, "compiler": compiler}
    files = {
        path: string.Template(Path(__file__).with_name(f"{source}.in").read_text()).substitute(
            fields
        )
        for path, source in templates.items()
    }
    files["csrc/infini_ops_abi.h"] = Path(get_include(), "infini_ops_abi.h").read_text()
    files["csrc/operands.h"] = Path(get_include(), "infini_ops/operands.h").read_text()
    folder = parent / f"infini-ops-{name}"
    try:
        folder.mkdir(parents=True)
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    except OSError as error:
        raise ArgumentValueError(f"cannot make {folder}: {error.strerror}") from None
    return folder
