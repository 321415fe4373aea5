"""The three ways to run a kernel: directly, through Triton's launcher, and interpreted."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from infini.ops._native import Kernel
from infini.ops.plugin._call import Call
from infini.ops.plugin.triton._compiler import Loaded
from infini.ops.plugin.triton._launch import Leaf, Leaves, passed
from infini.ops.plugin.triton._source import Source

Grid = tuple[int, int, int]

# The interpreter keeps its place in globals.
_interpreter_lock = threading.Lock()


class _PythonRunner:
    def __init__(
        self, launch: Callable[..., Any], leaves: Leaves, order: Sequence[str], note: str
    ) -> None:
        self._launch, self.note = launch, note
        self._leaves = [leaves[name] for name in order]

    def __call__(self, *arguments: Any) -> None:
        def value_of(leaf: Leaf | list[Leaf]) -> Any:
            if isinstance(leaf, list):
                return tuple(map(value_of, leaf))
            value = leaf.value if leaf.position < 0 else arguments[leaf.position]
            return ctypes.c_float(value).value if leaf.type == "fp32" else value

        self._launch(*map(value_of, self._leaves))


def compiled_runner(
    call: Call, loaded: Loaded, grid: Grid, leaves: Leaves
) -> Kernel | Callable[..., None] | str:
    if loaded.program is None:
        note = f"it runs through Triton's own launcher: {loaded.reason}"
        return _PythonRunner(loaded.kernel[grid], leaves, loaded.order, note)
    parameters = passed(leaves, loaded.order)
    positions = [(i, leaf.position) for i, leaf in enumerate(parameters) if leaf.position >= 0]
    return loaded.program._bind(call, grid, [leaf.bits for leaf in parameters], positions)


def interpreted_runner(source: Source, grid: Grid, leaves: Leaves) -> Callable[..., None]:
    import numpy

    def interpret(*arguments: Any) -> None:
        with _interpreter_lock, numpy.errstate(all="ignore"):
            source.function[grid](*arguments)

    note = "it runs in Triton's interpreter"
    return _PythonRunner(interpret, leaves, source.function.arg_names, note)
