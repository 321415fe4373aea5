"""A rank's share of a weight, and the joining of a fused layer's parts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.quantized import formats
from infini.ops._catalog.quantized.weight import QuantizedWeight, joined
from infini.ops._errors import UnsupportedError

Weight = Tensor | QuantizedWeight


def _by_cell(weight: QuantizedWeight, dim: int, cell: int, start: int, size: int) -> Any:
    """The scales and zeros of that range, in the largest cells that its ends allow."""
    is_last = start + size == weight.shape[dim]
    finer = math.gcd(cell, start, 0 if is_last else size)
    cells = torch.arange(start, start + size, finer, device=weight.device) // cell

    def taken(tensor: Tensor) -> Tensor:
        if tensor.itemsize == 1:  # Indexing lacks fp8 on some devices.
            return tensor.view(torch.uint8).index_select(dim, cells).view(tensor.dtype)
        return tensor.index_select(dim, cells)

    zeros = None if weight.zeros is None else taken(weight.zeros)
    return {"scales": taken(weight.scales), "zeros": zeros}, finer


def rows(weight: Weight, start: int, size: int) -> Weight:
    if size == weight.shape[0]:
        return weight
    if isinstance(weight, Tensor):
        return weight[start : start + size].clone()
    tensors, block_rows = _by_cell(weight, 0, weight.block_rows, start, size)
    for name in ("codes", "factor"):
        if (tensor := getattr(weight, name)) is not None:
            tensors[name] = tensor[start : start + size].clone()
    return dataclasses.replace(weight, **tensors, block_rows=block_rows)


def columns(weight: Weight, start: int, size: int, name: str) -> Weight:
    if size == weight.shape[1]:
        return weight
    if isinstance(weight, Tensor):
        return weight[:, start : start + size].contiguous()
    per_byte = formats.FORMATS[weight.format].per_byte
    if weight.order is not None or size % per_byte:
        problem = "is in activation order" if size % per_byte == 0 else "would be cut within a byte"
        raise UnsupportedError(f"`{name}` {problem}, so tensor parallelism cannot divide it")
    tensors, group_size = _by_cell(weight, 1, weight.group_size, start, size)
    codes = weight.codes[:, start // per_byte : (start + size) // per_byte].contiguous()
    return dataclasses.replace(weight, **tensors, codes=codes, group_size=group_size)


def are_alike(weights: Sequence[Weight]) -> bool:
    def kind(weight: Weight) -> object:
        if isinstance(weight, Tensor):
            return None
        order = None if weight.order is None else tuple(weight.order.tolist())
        return weight.format, weight.group_size, weight.scales.dtype, weight.factor is None, order

    return len({*map(kind, weights)}) == 1


def together(weights: Sequence[Any], is_stack: bool = False) -> Weight:
    """Of weights that are alike."""
    if len(weights) == 1 and not is_stack:
        return weights[0]  # type: ignore[no-any-return]
    if isinstance(weights[0], Tensor):
        return torch.stack([*weights]) if is_stack else torch.cat([*weights])
    return joined(weights, is_stack)
