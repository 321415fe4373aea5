"""Torch's state, as the native module reads it. Differences between versions end here.

These are torch's C functions rather than their Python wrappers: they run on every call. Their
names are private, so each has a slower stand-in. "Intercepted" is always a safe answer: the call
then goes through `torch.ops.infini`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

__all__ = ["DeviceContext", "FunctionalTensorMode", "Parameter", "Tensor"]

if getattr(sys.flags, "gil", None) == 0:
    raise ImportError("infini-ops needs the GIL; start Python without `PYTHON_GIL=0` or `-X gil=0`")

try:
    from torch.utils._device import DeviceContext
except ImportError:
    DeviceContext = None  # type: ignore[assignment,misc]
try:
    from torch._subclasses.functional_tensor import FunctionalTensorMode
except ImportError:
    FunctionalTensorMode = None  # type: ignore[assignment,misc]

_C: Any = torch._C

DEVICES_WITHOUT_MEMORY = ("lazy", "xla")


def private(path: str, stand_in: Any) -> Any:
    """What `torch._C` has at that dotted path."""
    try:
        return functools.reduce(getattr, path.split("."), _C)
    except AttributeError:
        return stand_in


def _guess_vendor_device_type() -> str:
    return next((name for name in ("npu", "mlu", "musa") if hasattr(torch, name)), "privateuseone")


@contextlib.contextmanager
def _without_any_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda", "xpu", "mps", vendor_device_type()):
            if autocast_dtype(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


interception_probes = (
    private("_len_torch_dispatch_stack", lambda: True),
    private("_is_tracing", getattr(torch.jit, "is_tracing", bool)),
    private("_are_functorch_transforms_active", lambda: True),
)
forward_ad_globals = vars(torch.autograd.forward_ad)
profiler_globals = vars(torch.autograd.profiler)
profiler_range = private("_profiler._RecordFunctionFast", torch.autograd.profiler.record_function)
# Only a lone mode is lifted, and only if it is a `DeviceContext`.
function_mode_count = private("_len_torch_function_stack", lambda: 2)
pop_function_mode = private("_pop_torch_function_stack", None)
push_function_mode = private("_push_on_torch_function_stack", None)
if not (pop_function_mode and push_function_mode):
    pop_function_mode = push_function_mode = lambda *_: None
is_grad_enabled = torch.is_grad_enabled
is_inference_mode = torch.is_inference_mode_enabled
is_deterministic = private(
    "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
without_autocast = private("_DisableAutocast", _without_any_autocast)
increment_version = private("_increment_version", torch.autograd.graph.increment_version)
vendor_device_type: Callable[[], str] = private(
    "_get_privateuse1_backend_name", _guess_vendor_device_type
)
_is_functional = getattr(torch, "_is_functional_tensor", None) or (
    lambda tensor: "Functionalize" in str(_C._dispatch_keys(tensor))
)
_is_key_excluded = private("_dispatch_tls_is_dispatch_key_excluded", None)


def extension_path() -> str:
    return str(_C.__file__)


def intercepting_keys() -> list[int]:
    """The dispatch keys that `jit.trace` and the `torch.func` transforms turn on."""
    names = ("Tracer", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")
    return [int(_C._dispatch_key_parse(name)) for name in names]


AUTOCAST_KEYS = [
    key
    for device in ("CPU", "CUDA", "PrivateUse1", "XPU", "MPS", "XLA", "HPU")
    if hasattr(_C.DispatchKey, key := f"Autocast{device}")
]


def autocast_keys() -> list[tuple[int, int]]:
    """DLPack's device types, each with the dispatch key that is excluded while autocast is off."""
    names = {1: "AutocastCPU", 2: "AutocastCUDA", 10: "AutocastCUDA", 12: "AutocastPrivateUse1"}
    return [(code, int(_C._dispatch_key_parse(name))) for code, name in names.items()]


def _autocast_key(device_type: str) -> str:
    is_vendors = device_type == vendor_device_type()
    return "Autocast" + ("PrivateUse1" if is_vendors else device_type.upper())


def autocast_dtype(device_type: str) -> Any:
    """`None` while autocast is off."""
    key = _autocast_key(device_type)
    if key not in AUTOCAST_KEYS or (
        _is_key_excluded(getattr(_C.DispatchKey, key))
        if _is_key_excluded
        else not torch.is_autocast_enabled(device_type)
    ):
        return None
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device_type)
    if device_type in ("cpu", "cuda"):
        return getattr(torch, f"get_autocast_{'cpu' if device_type == 'cpu' else 'gpu'}_dtype")()
    return getattr(torch, device_type).get_autocast_dtype()


def is_autocast(aten_operator: str, device_type: str) -> bool:
    name, _, overload = aten_operator.partition(".")
    found = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
    key = getattr(_C.DispatchKey, _autocast_key(device_type))
    return found is not None and bool(found.has_kernel_for_dispatch_key(key))


def sample_tensors() -> list[Tensor]:
    tensor, other = torch.empty(37, device="cpu"), torch.empty(101, device="cpu")
    return [tensor, tensor[1:], Parameter(other, requires_grad=False)]


def bytes_from_start(tensor: Tensor) -> int | None:
    """From its first element to the end of its storage. `None` if it hides that."""
    if tensor.device.type in DEVICES_WITHOUT_MEMORY or _is_functional(tensor):
        return None  # Asking for the storage of one can crash torch.
    try:
        return tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    except (RuntimeError, NotImplementedError):
        return None


def owns_its_storage(tensor: Tensor) -> bool:
    """No other tensor has its memory. The storage object that is made to ask is the second user."""
    count = getattr(_C, "_storage_Use_Count", None)
    storage = tensor.untyped_storage()
    return count is not None and bool(storage.resizable() and count(storage._cdata) == 2)


def _increment_takes_tuple() -> bool:
    try:
        increment_version(())
    except (TypeError, RuntimeError):
        return False
    return True


increment_takes_tuple = _increment_takes_tuple()

_HAS_PRECISIONS = hasattr(torch.backends, "fp32_precision")
_precision = private(
    "_get_fp32_precision_getter",
    lambda backend, kind: getattr(getattr(torch.backends, backend), kind).fp32_precision,
)
# Reading `allow_tf32` raises once `fp32_precision` has been set, but not the other way round.
tf32_setting: Callable[[], object] = (
    functools.partial(_precision, "cuda", "matmul")
    if _HAS_PRECISIONS
    else private("_get_cublas_allow_tf32", lambda: torch.backends.cuda.matmul.allow_tf32)
)


def allows_tf32() -> bool:
    return tf32_setting() in (True, "tf32")


def cpu_precision() -> str:
    """What the CPU may round the factors of fp32 products to: "tf32", "bf16" or nothing."""
    if _HAS_PRECISIONS:
        setting = str(_precision("mkldnn", "matmul"))
        return setting if setting in ("tf32", "bf16") else ""
    return "bf16" if torch.get_float32_matmul_precision() == "medium" else ""


has_amx = bool(getattr(torch.cpu, "_is_amx_tile_supported", bool)())


@functools.cache
def lacks_cpu_products(dtype: torch.dtype) -> bool:
    """Without oneDNN's, torch multiplies 16-bit matrices one dot product at a time."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return bool(name) and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()


class _DtypeCodes(dict[torch.dtype, tuple[int, int, int]]):
    """DLPack's type code, bit count and lanes."""

    def __missing__(self, dtype: torch.dtype) -> tuple[int, int, int]:
        name = str(dtype).removeprefix("torch.")
        families = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
        eight_bit_floats = {"e4m3fn": 10, "e4m3fnuz": 11, "e5m2": 12, "e5m2fnuz": 13, "e8m0fnu": 14}
        if name == "float4_e2m1fn_x2":
            self[dtype] = (17, 4, 2)
        elif name.startswith("float8_"):
            self[dtype] = (eight_bit_floats[name.removeprefix("float8_")], 8, 1)
        else:
            self[dtype] = (families[name.rstrip("0123456789")], dtype.itemsize * 8, 1)
        return self[dtype]


class _DeviceCodes(dict[torch.device, tuple[int, int]]):
    """DLPack's device type and index. Types that it lacks get codes of our own."""

    def __init__(self) -> None:
        self._types = {"cpu": 1, "cuda": 10 if torch.version.hip else 2, "mps": 8, "xpu": 14}

    def __missing__(self, device: torch.device) -> tuple[int, int]:
        if device.type == vendor_device_type():
            code = 12
        else:
            code = self._types.setdefault(device.type, 1000 + len(self._types))
        self[device] = (code, device.index or 0)
        return self[device]


dtype_codes = _DtypeCodes()
device_codes = _DeviceCodes()
