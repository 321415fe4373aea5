"""Installs vLLM's Python alone. Its published wheel needs CUDA, and pins a torch of its own."""

from __future__ import annotations

import importlib.metadata
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from infini.ops._errors import ArgumentValueError, ExecutionError
from infini.ops._integrations.vllm import releases

# Of vLLM's requirements, those that serving text needs. They keep its bounds.
_KEPT = (
    *("aiohttp", "blake3", "cachetools", "cbor2", "cloudpickle", "einops", "fastapi", "ijson"),
    *("jsonschema", "llguidance", "model-hosting-container-standards", "msgspec", "numpy"),
    *("openai", "openai-harmony", "oss-harmony", "partial-json-parser", "pillow", "psutil"),
    *("prometheus-fastapi-instrumentator", "prometheus_client", "py-cpuinfo", "pybase64"),
    *("pydantic", "python-json-logger", "pyzmq", "regex", "requests", "sentencepiece"),
    *("setproctitle", "starlette", "tiktoken", "watchfiles"),
    *("lark", "lm-format-enforcer", "outlines_core"),  # For structured output.
)
_ADDED = ("loguru", "python-multipart", "transformers==5.17.*", "uvicorn", "uvloop")
_COMPILED = re.compile(r"\.so$|/vllm-rs$|/third_party/.*\.(h|hpp|cuh?|inl)$")


def _pip(*arguments: str | Path) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode:
        raise ExecutionError(f"`pip {arguments[0]}` exited with {status}")


def _is_kept(line: str) -> bool:
    required = re.match(r"Requires-Dist: ([\w-]+)", line)
    return not required or (required[1] in _KEPT and "extra ==" not in line)


def without_kernels(wheel: Path, folder: Path) -> Path:
    """A copy that fits any machine, and requires only what we need."""
    copy = folder / f"{'-'.join(wheel.name.split('-')[:2])}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(copy, "w") as target:
        names = [name for name in source.namelist() if not _COMPILED.search(name)]
        for name in names:
            data = source.read(name)
            if name.endswith(".dist-info/METADATA"):
                text = "".join(filter(_is_kept, data.decode().splitlines(keepends=True)))
                data = text.replace("fastapi[standard]", "fastapi").encode()
            elif name.endswith(".dist-info/WHEEL"):
                data = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            elif name.endswith(".dist-info/RECORD"):
                data = "".join(f'"{kept}",,\n' for kept in names if kept[-1] != "/").encode()
            target.writestr(name, data)
    return copy


def _has_kernels() -> bool:
    try:
        return any(file.suffix == ".so" for file in importlib.metadata.files("vllm") or ())
    except importlib.metadata.PackageNotFoundError:
        return False


def install(release: str) -> None:
    if not re.fullmatch(r"\d+\.\d+\.\d+", release):
        raise ArgumentValueError(f"`--release` must be like {releases.TRIED[0]}, not {release!r}")
    if _has_kernels():
        raise ArgumentValueError(
            "this environment has vLLM with its own kernels, which serves as it is; "
            "to replace it, uninstall it first"
        )
    with tempfile.TemporaryDirectory() as name:
        folder, platform = Path(name), "--platform=manylinux_2_28_x86_64"
        _pip(
            "download", "--no-deps", "--only-binary=:all:", platform, "-d", name, f"vllm=={release}"
        )
        _pip("install", without_kernels(next(folder.glob("*.whl")), folder), *_ADDED)
    # Their requirements would replace a vendor's torch or Triton.
    _pip("install", "--no-deps", *releases.helpers(release))
