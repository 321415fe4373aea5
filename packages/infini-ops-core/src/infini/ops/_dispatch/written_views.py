"""Writing to a view under `torch.compile`.

Torch functionalizes such a call by making the view again from its base, and gets the place wrong
if the offset is symbolic, if the base has an offset of its own, or if their dtypes differ. So it is
shown only whole bases, and the views are made when the graph runs.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_SCHEMA = "_on_views(Tensor(a!)[] bases, Tensor[] tensors, SymInt[] integers, str call) -> ()"

# By operator. Each takes every parameter's value, and the controls.
RUNNERS: dict[str, Callable[[tuple[Any, ...], Mapping[str, Any]], Any]] = {}


class _Packer:
    """Splits arguments into what a graph passes, and JSON for the rest."""

    def __init__(self) -> None:
        self.bases: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int | torch.SymInt] = []

    def view(self, view: Tensor) -> Any:
        base = base_of(view)
        if not any(base is known for known in self.bases):
            self.bases.append(base)
        start = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
        geometry = [base.stride(), view.shape, view.stride(), start]
        index = [base is known for known in self.bases].index(True)
        return {"view": [index, self.value(view.dtype), *map(self.value, geometry)]}

    def value(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.value(item) for item in value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return {"tensor": None}
        if isinstance(value, torch.SymInt):
            self.integers.append(value)
            return {"integer": None}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.SymFloat):
            return float(value)
        return bool(value) if isinstance(value, torch.SymBool) else value


def _view(
    base: Tensor, dtype: torch.dtype, traced: list[int], shape: Any, strides: Any, start: int
) -> Tensor:
    steps = zip(base.shape, base.stride(), traced, strict=True)
    if any(size > 1 and stride != expected for size, stride, expected in steps):
        raise RuntimeError("the compiler changed the strides of a tensor whose view is written")
    offset = (base.storage_offset() * base.itemsize + start) // dtype.itemsize
    if dtype is base.dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


_parsed = functools.lru_cache(maxsize=1024)(json.loads)


def _unpack(item: Any, bases: list[Tensor], passed: Mapping[str, Iterator[Any]]) -> Any:
    match item:
        case list():
            return [_unpack(part, bases, passed) for part in item]
        case {"view": [index, *rest]}:
            return _view(bases[index], *_unpack(rest, bases, passed))
        case {"dtype": name}:
            return getattr(torch, name)
        case {"complex": parts}:
            return complex(*parts)
        case dict():
            return next(passed[next(iter(item))])
    return item


def _run(bases: list[Tensor], tensors: list[Tensor], integers: list[int], call: str) -> None:
    passed: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "integer": iter(integers)}
    name, packed, controls = _parsed(call)
    RUNNERS[name](tuple(_unpack(packed, bases, passed)), controls)


def define(library: Any) -> None:
    library.define(_SCHEMA)
    library.impl("_on_views", _run, "CompositeExplicitAutograd")
    library.impl("_on_views", lambda *_: None, "Meta")


def base_of(tensor: Tensor) -> Tensor:
    """Of one that is being functionalized. It is its own, unless it is a view."""
    from torch._higher_order_ops.auto_functionalize import get_base

    base = get_base(tensor)
    return tensor if base is None else base


def record(
    name: str, values: Sequence[Any], written: Sequence[int], controls: Mapping[str, Any]
) -> None:
    """Adds a call whose outputs are all given to the graph."""
    packer = _Packer()
    packed = [
        packer.view(value) if position in written else packer.value(value)
        for position, value in enumerate(values)
    ]
    call = json.dumps([name, packed, controls])
    torch.ops.infini._on_views(packer.bases, packer.tensors, packer.integers, call)
