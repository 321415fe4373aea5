"""The MetaX backend of infini-ops: MACA kernels and mcBLAS in slot 0, MetaX's libraries in 1."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

import torch

from infini.ops.plugin import Backend, Implementation, Library, Runtime, TritonRuntime, hookimpl
from infini_ops_metax import _attention, _mcoplib, _routing

_SOURCE = "https://developer.metax-tech.com"
_LIBRARY_PATH = Path(__file__).with_name("libinfini_ops_metax.so")
_SLOT_1 = {"mcoplib._C": _mcoplib, "mcoplib._moe_C": _routing, "flash_attn": _attention}


class _MacaRuntime(Runtime):
    def identity(self, device: torch.device) -> Mapping[str, str]:
        names = ("flash_attn", "flash_mla", "mcoplib")
        facts = {"maca": str(getattr(torch.version, "maca", "")), **super().identity(device)}
        return facts | {name: _version_of(name) for name in names}

    def triton(self, device: torch.device) -> TritonRuntime:
        return TritonRuntime()


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _why_unavailable() -> str | None:
    # Older builds have only the suffix.
    if not hasattr(torch.version, "maca") and "metax" not in torch.__version__:
        return f"torch {torch.__version__} is not MetaX's build; get it and MACA from {_SOURCE}"
    if not torch.cuda.is_available():
        return "torch sees no MetaX GPU; check `mx-smi`"
    return None


@functools.cache
def _load() -> tuple[list[Implementation], list[str]]:
    """What is there, and a note on each part that is not."""
    found, notes = [], []
    try:
        found += Library(str(_LIBRARY_PATH)).implementations("maca")
    except Exception as error:
        cause = error if _LIBRARY_PATH.exists() else "no MACA compiled it for this wheel"
        notes.append(f"No slot 0: {cause}. Build it with `MACA_PATH` set to the SDK from {_SOURCE}")
    for name, part in _SLOT_1.items():
        try:
            importlib.import_module(name)
            found += part.IMPLEMENTATIONS
        except Exception as error:
            notes.append(f"Slot 1 lacks `{name}` ({error}). Get MetaX's build from {_SOURCE}")
    return found, notes


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "metax",
        importlib.metadata.version("infini-ops-metax"),
        "cuda",
        unavailable=_why_unavailable,
        owns=lambda device: True,
        runtime=_MacaRuntime(),
        notes=lambda: [] if _why_unavailable() else _load()[1],
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return _load()[0]
