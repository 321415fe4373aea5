"""The calls that each operator is checked with, on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from infini.ops._bench.job import Tensors
from infini.ops._bench.model import Model
from infini.ops._bench.model_cases import layer_cases
from infini.ops._bench.workloads import values_of
from infini.ops._cases.operands import as_type, distinct_elements, retyped
from infini.ops._cases.values import sampled_calls
from infini.ops._errors import InfiniOpsError
from infini.ops._registry.kv_cache import KVCacheLayout
from infini.ops._registry.slot import Slot
from infini.ops.declare._call import Call
from infini.ops.declare._checking import check
from infini.ops.declare._declaration import Declaration
from infini.ops.declare._dtypes import FLOATS

Values = list[Any]  # Of every parameter.


def _of_a_decoder(
    declaration: Declaration, dtype: torch.dtype, layout: KVCacheLayout
) -> Iterator[Values]:
    """Vendors' fused kernels often take little else."""
    model, tensors = Model(256, 384, 512, 256, 128, None, dtype), Tensors(torch.device("cpu"))
    for tokens in (1, 5):
        for case in layer_cases(model, tokens, 2 * layout.block_size + 3, layout):
            if case.operator == declaration.name:
                values = values_of(case, tensors)
                for name, valid in declaration.valid_values(tensors.generator, *values).items():
                    if torch.is_tensor(target := values[declaration.positions[name]]):
                        view, filling = distinct_elements(target, valid)
                        view.copy_(filling)
                yield values


def _emptied(declaration: Declaration, values: Values) -> Values:
    """With no rows in the tensors that have as many as the first."""
    rows = declaration.tensors(values)[0][1].shape[:1]
    return [v[:0] if torch.is_tensor(v) and rows and v.shape[:1] == rows else v for v in values]


def _is_valid(declaration: Declaration, values: Values) -> bool:
    try:
        check(declaration, values)
    except InfiniOpsError:
        return False
    return True


def samples(
    slot: Slot, declaration: Declaration, dtype: torch.dtype, layout: KVCacheLayout
) -> list[Values]:
    """None, if the operator does not take the dtype."""
    found = sampled_calls(declaration, dtype)
    if slot.implementation.samples:
        found += sampled_calls(declaration, dtype, slot.implementation.samples)
    if dtype is declaration.dtypes[0]:  # Those must be valid.
        for values in found if declaration.writable else ():
            check(declaration, values)
    if dtype in FLOATS and declaration.writable:
        found += _of_a_decoder(declaration, dtype, layout)
        found += [_emptied(declaration, values) for values in found[:2]]
    return [v for v in found if not declaration.writable or _is_valid(declaration, v)]


def with_other_numbers(call: Call, values: Values) -> Iterator[tuple[str, Values]]:
    """Calls that differ from this one in a number such as `alpha`, and how."""
    for position, parameter in enumerate(call.declaration.canonical):
        if type(number := values[position]) in (int, float):
            for trial in parameter.trials:
                if trial is not None and (other := as_type(type(number), trial)) != number:
                    yield "plan reused", [*values[:position], other, *values[position + 1 :]]
    for arguments in retyped(call):
        varied = [
            n if type(n) in (int, float) else v for n, v in zip(arguments, values, strict=False)
        ]
        if _is_valid(call.declaration, varied := varied + values[len(varied) :]):
            yield "another type of number", varied
