"""What this machine has of Cambricon's software and devices."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from infini.ops.plugin import Call, Runtime, TritonRuntime

LIBRARY_PATH = Path(__file__).with_name("libinfini_ops_cambricon.so")

_DOWNLOADS = "https://developer.cambricon.com"
_OLDEST_WITH_BFLOAT16 = 5


def _mlu() -> Any:
    """`torch.mlu`, which importing `torch_mlu` adds."""
    return getattr(torch, "mlu", None)


def _why_not_installed(module: str) -> str | None:
    if importlib.util.find_spec(module) is None:
        return f"`{module}` is not installed; get the build for your torch from {_DOWNLOADS}"
    return None


@functools.cache
def _why_not_imported(module: str) -> str | None:
    if reason := _why_not_installed(module):
        return reason
    try:
        importlib.import_module(module)
    except Exception as error:
        return (
            f"`{module}` failed to import ({error}); it needs the torch that it was built for, "
            f"and the Neuware SDK from {_DOWNLOADS} on `LD_LIBRARY_PATH`"
        )
    return None


def why_unavailable() -> str | None:
    extension = torch._C._get_privateuse1_backend_name()
    if extension not in ("privateuseone", "mlu"):
        return f"torch has room for one extension device, and `{extension}` has taken it"
    if reason := _why_not_imported("torch_mlu"):
        return reason
    if not _mlu().is_available():
        return "torch sees no MLU; check `cnmon` and `MLU_VISIBLE_DEVICES`"
    return None


def why_no_cnnl() -> str | None:
    if not LIBRARY_PATH.exists():
        return (
            "this wheel was built without the Neuware SDK, or did not compile with it; get it from "
            f"{_DOWNLOADS}, set `NEUWARE_HOME`, and build infini-ops-cambricon with `pip -v`"
        )
    if why_unavailable():  # `torch_mlu` must load its SDK first.
        return None
    try:
        ctypes.CDLL(str(LIBRARY_PATH))
    except OSError as error:
        return f"{error}; build infini-ops-cambricon from source with the SDK that `torch_mlu` uses"
    return None


def why_no_fused_operators() -> str | None:
    # It imports `torch_mlu`, so it is only looked for where that cannot work.
    return (_why_not_installed if why_unavailable() else _why_not_imported)("torch_mlu_ops")


def notes() -> Iterator[str]:
    for slot, reason in enumerate((why_no_cnnl(), why_no_fused_operators())):
        if reason:
            yield f"No slot {slot}: {reason}."
    yield "Both slots have run only on stand-ins, never on Cambricon's SDK."


def tensors_of(call: Call) -> Iterator[torch.Tensor]:
    return (value for value in call.arguments if isinstance(value, torch.Tensor))


def lacks_bfloat16(call: Call) -> str | None:
    is_used = any(tensor.dtype == torch.bfloat16 for tensor in tensors_of(call))
    if is_used and _mlu().get_device_capability(call.device)[0] < _OLDEST_WITH_BFLOAT16:
        return "bfloat16 needs an MLU of the 500 series or later"
    return None


def _version_of(module: str) -> str:
    return str(getattr(importlib.import_module(module), "__version__", "unknown"))


class MluRuntime(Runtime):
    """`torch.mlu` follows `torch.cuda`, so its streams and its timer need nothing of their own."""

    def triton(self, device: torch.device) -> TritonRuntime | None:
        """Only Cambricon's build of Triton has this folder. Importing Triton would be slow."""
        spec = importlib.util.find_spec("triton")
        has_mlu = spec and spec.origin and (Path(spec.origin).parent / "backends/mlu").is_dir()
        return TritonRuntime() if has_mlu else None

    def identity(self, device: torch.device) -> Mapping[str, str]:
        properties = _mlu().get_device_properties(device)
        facts = {
            "device": properties.name,
            "cores": str(properties.multi_processor_count),
            "torch_mlu": _version_of("torch_mlu"),
        }
        if not why_no_cnnl():
            numbers = (ctypes.c_int * 6)()
            ctypes.CDLL(str(LIBRARY_PATH)).infini_ops_cambricon_versions(numbers)
            facts["cnnl"], facts["cnrt"] = (".".join(map(str, numbers[i : i + 3])) for i in (0, 3))
        if not why_no_fused_operators():
            facts["torch_mlu_ops"] = _version_of("torch_mlu_ops")
        return facts
