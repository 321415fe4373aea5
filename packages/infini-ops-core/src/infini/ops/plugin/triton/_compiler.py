"""Compiles and loads each specialization of a kernel once."""

from __future__ import annotations

import json
import os
import threading
from typing import Any, NamedTuple

import torch

from infini.ops import _settings
from infini.ops._errors import describe
from infini.ops._interrupts import raise_if_interrupted
from infini.ops._native import Lowered, Program
from infini.ops._registry.triton_runtime import TritonBinary, TritonRuntime
from infini.ops._triton_options import Options
from infini.ops.plugin.triton import _disk_cache
from infini.ops.plugin.triton._disk_cache import Compiled
from infini.ops.plugin.triton._launch import CONSTEXPR, Leaf, Leaves, leaves_of, passed
from infini.ops.plugin.triton._source import KernelSource

Target = tuple[str, int | str, int]


class Loaded(NamedTuple):
    order: list[int]  # Of the kernel's parameters, among the lowered arguments.
    program: Program | None = None
    kernel: Any = None  # With no `program`: Triton's `CompiledKernel`, and why it is needed.
    reason: str = ""


# Never emptied: a captured graph outlives its plan. A string says why there is no kernel.
_loaded: dict[tuple[object, ...], Loaded | str] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def compile_with_triton(
    source: KernelSource, leaves: Leaves, options: Options, target: Target
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    constants: dict[tuple[int, ...], Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def declare(leaf: Leaf, *path: int) -> str:
        if leaf.type == CONSTEXPR:
            constants[path] = leaf.value
        elif leaf.divisor != 1:
            attributes[path] = [["tt.divisibility", leaf.divisor]]
        return leaf.type

    signature: dict[str, object] = {}
    for index, name in enumerate(source.function.arg_names):
        leaf = leaves[name]
        if isinstance(leaf, list):
            signature[name] = tuple(declare(item, index, i) for i, item in enumerate(leaf))
        else:
            signature[name] = declare(leaf, index)
    return triton.compile(
        triton.compiler.ASTSource(source.function, signature, constants, attributes),
        target=GPUTarget(*target),
        options=dict(options.for_compiler, enable_fp_fusion=_settings.triton_fuses()),
    )


def _load(
    runtime: TritonRuntime,
    device: torch.device,
    source: KernelSource,
    lowered: Lowered,
    options: Options,
) -> Loaded:
    target, leaves = runtime.target(device), leaves_of(lowered)
    path = _disk_cache.path_of(
        source.digest, lowered.specialization(), options.for_compiler, target
    )
    kernel, compiled = None, _disk_cache.read(path)
    if compiled is None:
        kernel = compile_with_triton(source, leaves, options, target)
        metadata = json.loads(json.dumps(kernel.metadata._asdict(), default=str))
        compiled = Compiled(kernel.kernel, metadata, list(source.function.arg_names))
        _disk_cache.write(path, compiled)
    sizes = tuple(4 if leaf.type == "fp32" else 8 for leaf in passed(leaves, compiled.order))
    program = runtime.load(device, TritonBinary(compiled.code, compiled.metadata, sizes))
    order = list(map(list(leaves).index, compiled.order))
    if isinstance(program, Program):
        return Loaded(order, program)
    kernel = kernel or compile_with_triton(source, leaves, options, target)
    kernel[1, 1, 1]  # Loads it, and raises if the device lacks the resources.
    return Loaded(order, None, kernel, program)


def _last_cause(error: BaseException) -> str:
    """Triton's errors quote the source, and end with what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    return describe(error).strip().splitlines()[-1]


def load(
    runtime: TritonRuntime,
    device: torch.device,
    source: KernelSource,
    lowered: Lowered,
    options: Options,
) -> Loaded | str:
    key = (runtime, device, source, lowered.specialization(), options.for_compiler)
    if loaded := _loaded.get(key):
        return loaded
    with _lock:
        if key not in _loaded:
            try:
                _loaded[key] = _load(runtime, device, source, lowered, options)
            except OSError:
                raise  # A full disk may not stay so.
            except Exception as error:
                raise_if_interrupted()
                _loaded[key] = f"Triton could not compile or load it: {_last_cause(error)}"
        return _loaded[key]
