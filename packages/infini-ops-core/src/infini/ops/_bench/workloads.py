"""Cases as calls, and as words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from infini.ops._bench.job import Tensors
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from infini.ops.declare._checking import check
from infini.ops.declare._declaration import Case, Declaration
from infini.ops.tuning._signature import dtype_name

Shape = tuple[int, ...]

_SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def completed(declaration: Declaration, values: list[Any], device: torch.device) -> list[Any]:
    """With contiguous outputs for those that are omitted."""
    results = check(declaration, values)[1]
    for position, result in zip(declaration.outputs(values), results, strict=True):
        if values[position] is None:
            values[position] = torch.empty(result.shape, dtype=result.dtype, device=device)
    return values


def bound(case: Case, tensors: Sequence[torch.Tensor]) -> list[Any]:
    given = case.arrange(*tensors) if case.arrange else tensors
    return bind(DECLARATIONS[case.operator], given, case.options)


def values_of(case: Case, tensors: Tensors) -> list[Any]:
    """Of every parameter."""
    values = bound(case, [tensors.random(shape, case.dtype) for shape in case.shapes])
    return completed(DECLARATIONS[case.operator], values, tensors.device)


def case_label(case: Case) -> str:
    return label_of(case.operator, case.dtype, case.shapes, case.role)


def label_of(operator: str, dtype: torch.dtype, shapes: Iterable[Shape], role: str = "") -> str:
    sizes = " ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
    return " ".join(
        filter(None, (operator, role, _SHORT_NAMES.get(dtype, dtype_name(dtype)), sizes))
    )


def spell(values: Iterable[Any], separator: str = " ") -> str:
    """A call's arguments, with each tensor's dtype, shape and strides."""

    def word(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"{dtype_name(value.dtype)}{list(value.shape)}/{list(value.stride())}"
        return spell(value, "+") if isinstance(value, list | tuple) else repr(value)

    return separator.join(map(word, values))
