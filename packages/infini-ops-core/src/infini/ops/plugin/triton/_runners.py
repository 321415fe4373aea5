"""The ways to run a kernel: directly, through Triton's launcher, and interpreted."""

from __future__ import annotations

import copy
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from infini.ops._native import Kernel, Lowered
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Parameter
from infini.ops.plugin.triton._compiler import Loaded
from infini.ops.plugin.triton._launch import Launches, Leaf, leaves_of
from infini.ops.plugin.triton._source import KernelSource

Grid = tuple[int, int, int]

# The interpreter keeps its place in globals.
_interpreter_lock = threading.Lock()


def _value_of(leaf: Leaf | list[Leaf], arguments: Sequence[Any]) -> Any:
    if isinstance(leaf, list):
        return tuple(_value_of(item, arguments) for item in leaf)
    value = leaf.value if leaf.position < 0 else arguments[leaf.position]
    return ctypes.c_float(value).value if leaf.type == "fp32" else value


class _PythonRunner:
    def __init__(
        self, launch: Callable[..., Any], leaves: Sequence[Leaf | list[Leaf]], note: str
    ) -> None:
        self._launch, self._leaves, self.note = launch, leaves, note

    def __call__(self, *arguments: Any) -> None:
        self._launch(*(_value_of(leaf, arguments) for leaf in self._leaves))


def compiled_runner(
    call: Call, loaded: Loaded, grid: Grid, lowered: Lowered
) -> Kernel | Callable[..., None] | str:
    if loaded.program is not None:
        return loaded.program._bind(call, grid, lowered, loaded.order)
    note = f"it runs through Triton's own launcher: {loaded.reason}"
    leaves = list(leaves_of(lowered).values())
    return _PythonRunner(loaded.kernel[grid], [leaves[i] for i in loaded.order], note)


def with_scratch(call: Call, launches: Launches) -> Call:
    """As if the scratch tensors were its last parameters."""
    known, names = call.declaration.canonical[: len(call.arguments)], launches.scratch
    declaration = copy.copy(call.declaration)
    vars(declaration)["canonical"] = canonical = (*known, *map(Parameter, names))
    vars(declaration)["positions"] = {p.name: index for index, p in enumerate(canonical)}
    models = (torch.empty(1, dtype=dtype, device=call.device) for _, dtype in names.values())
    wider = call._resized((*call.arguments, *models), call.results)
    wider.declaration = declaration
    return wider


def chained_runner(
    device: torch.device, launches: Launches, runners: Sequence[Callable[..., None]]
) -> Callable[..., None]:
    layouts = list(launches.scratch.values())

    def run(*arguments: Any) -> None:
        scratch = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
        for runner in runners:
            runner(*arguments, *scratch)

    return run


def interpreted_runner(source: KernelSource, grid: Grid, lowered: Lowered) -> Callable[..., None]:
    import numpy

    def interpret(*arguments: Any) -> None:
        with _interpreter_lock, numpy.errstate(all="ignore"):
            source.function[grid](*arguments)

    leaves, note = leaves_of(lowered), "it runs in Triton's interpreter"
    return _PythonRunner(interpret, [leaves[name] for name in source.function.arg_names], note)
