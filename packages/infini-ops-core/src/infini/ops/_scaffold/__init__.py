"""Writes a new backend's package from the templates in this folder."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from pathlib import Path

from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops._scaffold._toolchains import TOOLCHAINS
from infini.ops.plugin import get_include

# Device types whose runtime is CUDA's under their own name.
GPU_COMPILERS = {"cuda": "nvcc -x cu -Xcompiler=-fPIC", "musa": "mcc -x musa -fPIC -lmusart"}
_HOST_COMPILER = "c++ -fPIC"
_RESERVED = ("core", "ninetoothed")
_PORTABLE = ("*.h", "infini_ops/*.h", "infini_ops/*.py")
_PORTABLE_FOLDERS = ("host", "gpu", "cuda_like")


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


def _fields(name: str) -> dict[str, str]:
    return {"name": name, "module": "infini_ops_" + name.replace("-", "_")}


def _filled(templates: dict[str, str], fields: Mapping[str, object]) -> dict[str, str]:
    common = {"pyproject.toml": "pyproject.toml", "tests/test_conformance.py": "conformance.py"}
    here = Path(__file__).parent
    return {
        path: string.Template((here / f"{source}.in").read_text()).substitute(fields)
        for path, source in (common | templates).items()
    }


def _write(folder: Path, files: dict[str, str]) -> Path:
    try:
        folder.mkdir(parents=True)
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    except OSError as error:
        raise ArgumentValueError(f"cannot make {folder}: {error.strerror}") from None
    return folder


def write_package(name: str, device_type: str, parent: Path) -> Path:
    """With one kernel. Returns its folder, which must not exist yet."""
    _validate(name, device_type)
    compiler = GPU_COMPILERS.get(device_type, _HOST_COMPILER)
    fields = _fields(name) | {"device_type": device_type, "compiler": compiler}
    templates = {
        "README.md": "README.md",
        "hatch_build.py": "hatch_build.py",
        "csrc/library.cc": "library.cc",
        "csrc/add.h": "add_on_gpu.h" if device_type in GPU_COMPILERS else "add_on_host.h",
        f"src/{fields['module']}/__init__.py": "backend.py",
    }
    files = _filled(templates, fields)
    files["csrc/infini_ops_abi.h"] = Path(get_include(), "infini_ops_abi.h").read_text()
    files["csrc/operands.h"] = Path(get_include(), "infini_ops/operands.h").read_text()
    return _write(parent / f"infini-ops-{name}", files)


def write_whole_package(name: str, toolchain: str, parent: Path) -> Path:
    """Likewise, with a copy of the portable kernels, so that it builds without infini-ops."""
    if toolchain not in TOOLCHAINS:
        raise ArgumentValueError(
            f"`--toolchain` must be one of {', '.join(TOOLCHAINS)}, not `{toolchain}`"
        )
    _validate(name, TOOLCHAINS[toolchain].device_type)
    fields = _fields(name) | TOOLCHAINS[toolchain]._asdict() | {"toolchain": toolchain}
    templates = {
        "README.md": "whole/README.md",
        "hatch_build.py": "whole/hatch_build.py",
        "csrc/sdk.h": f"whole/{toolchain}.h",
        f"src/{fields['module']}/__init__.py": "whole/backend.py",
    }
    files, include = _filled(templates, fields), Path(get_include())
    for pattern in (*_PORTABLE, *(f"infini_ops/{folder}/*" for folder in _PORTABLE_FOLDERS)):
        files |= {f"core/{p.relative_to(include)}": p.read_text() for p in include.glob(pattern)}
    return _write(parent / f"infini-ops-{name}", files)
