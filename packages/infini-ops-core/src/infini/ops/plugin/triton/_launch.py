"""A kernel's arguments for one plan, and the part of them that it is compiled for."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops._native import ALIGNMENT, misalignment
from infini.ops.plugin._call import Call
from infini.ops.plugin.triton._source import Source

CONSTEXPR = "constexpr"

_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float64: "fp64",
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Specialized(NamedTuple):
    """An integer whose kernel is compiled apart for 0, for 1 and for multiples of `multiple`.

    Triton needs to know this of strides and bounds before it loads several elements at once.
    """

    value: int
    multiple: int = 16


class Launch:
    """The grid, and the kernel's arguments by name.

    A string names the operator's parameter to pass on each call: a tensor as its address, a number
    in fp32. A kernel's parameter that is named like one of the operator's needs no mention.
    Integers, alone or in tuples, are passed in 64 bits, and a new value never recompiles.
    """

    def __init__(self, grid: Sequence[int], /, **arguments: Any) -> None:
        sizes = [*map(operator.index, grid), 1, 1]
        if not (3 <= len(sizes) <= 5 and min(sizes) > 0 and max(sizes) < 1 << 31):
            raise ArgumentValueError(f"the grid {grid} must have 1 to 3 sizes from 1 to 2**31 - 1")
        self._grid = (sizes[0], sizes[1], sizes[2])
        self._arguments = arguments


class Leaf(NamedTuple):
    """One scalar or pointer."""

    type: str  # As in Triton's signatures.
    detail: object  # What is known to divide it, or the `repr` of a constant.
    value: Any = 0
    position: int = -1  # Among the call's arguments, if it is taken from there each time.

    @property
    def bits(self) -> int:
        if self.type == "fp32":
            return int.from_bytes(struct.pack("<f", self.value), "little")
        return int(self.value)


Leaves = Mapping[str, Leaf | list[Leaf]]


def _constant(value: Any) -> Leaf:
    return Leaf(CONSTEXPR, repr(value), value)


def _from_call(call: Call, name: str) -> Leaf:
    position = call._declaration.positions.get(name)
    if position is None:
        raise ArgumentValueError(f"`{call.operator}` has no parameter `{name}`")
    value = call.arguments[position]
    if isinstance(value, torch.Tensor):
        if value.device != call.device:
            raise ArgumentValueError(f"`{name}` is not on {call.device}")
        if value.dtype not in _ELEMENT_TYPES:
            raise ArgumentTypeError(f"`{name}` has dtype {value.dtype}, which Triton lacks")
        multiple = 1 if misalignment(value) else ALIGNMENT
        return Leaf("*" + _ELEMENT_TYPES[value.dtype], multiple, 0, position)
    if value is None or call._declaration.canonical[position].is_keyed:
        return _constant(value)
    if not isinstance(value, int | float):
        raise ArgumentTypeError(f"`{name}` is neither a tensor nor a real number")
    return Leaf("fp32", 1, 0, position)


def _leaf(call: Call, value: Any) -> Leaf:
    kind = type(value)
    if kind is int:
        return Leaf("i64", 1, value)
    if kind is Specialized:
        value, multiple = value
        if value in (0, 1):
            return _constant(value)
        return Leaf("i64", 1 if value % multiple else multiple, value)
    if kind is str:
        return _from_call(call, value)
    if kind is float:
        return Leaf("fp32", 1, value)
    if kind is bool or value is None:
        return _constant(value)
    raise ArgumentTypeError(
        f"a `Launch` takes numbers and the names of the operator's parameters, not {kind.__name__}"
    )


def lower(call: Call, source: Source, launch: Launch, constexprs: Mapping[str, Any]) -> Leaves:
    leaves: dict[str, Leaf | list[Leaf]] = {}
    for name, value in {**constexprs, **launch._arguments}.items():
        if source.is_constexpr(name):
            leaves[name] = _constant(value)
        elif type(value) is not Specialized and isinstance(value, tuple | list):
            leaves[name] = [_leaf(call, item) for item in value]
        else:
            leaves[name] = _leaf(call, value)
    for name in source.implied:
        if name not in leaves:
            leaf = leaves[name] = _from_call(call, name)
            if source.is_constexpr(name) and leaf.type != CONSTEXPR:
                raise ArgumentTypeError(f"`{name}` changes with each call, so it is no constexpr")
    return leaves


def specialization(leaves: Leaves) -> tuple[object, ...]:
    """Launches that agree in this share a compilation."""
    return tuple(
        (name, tuple([item[:2] for item in leaf]) if isinstance(leaf, list) else leaf[:2])
        for name, leaf in leaves.items()
    )


def passed(leaves: Leaves, order: Sequence[str]) -> list[Leaf]:
    """Those that remain parameters of the compiled kernel."""
    flat: list[Leaf] = []
    for name in order:
        leaf = leaves[name]
        flat += leaf if isinstance(leaf, list) else [leaf]
    return [leaf for leaf in flat if leaf.type != CONSTEXPR]
