"""Rotary embedding from two tables, and the forms that only fix an argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.requirements import (
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._compat.adapter import Target
from infini.ops._config import Config
from infini.ops._errors import ArgumentValueError
from infini.ops.declare._checking import check_output
from infini.ops.declare._declaration import Result

# For the steps around the target, which a call that forbids measuring also takes.
_UNMEASURED = Config(auto_select=False)


def rotary_embedding_infinilm(
    rotate: Target,
    input: Tensor,
    pos_ids: Tensor,
    sin_table: Tensor,
    cos_table: Tensor,
    is_neox: bool,
    out: Tensor | None = None,
) -> Tensor:
    """Rotates `[S, H, D]` or `[B, S, H, D]`. Here `is_neox` pairs neighbours, not halves."""
    if input.dim() not in (3, 4) or input.shape[-1] % 2:
        raise ArgumentValueError(
            f"`input` must be [S, H, D] or [B, S, H, D] with an even D, not {list(input.shape)}"
        )
    tokens, depth = input.shape[:-2], input.shape[-1]
    require_indices("pos_ids", pos_ids, *(tokens if pos_ids.dim() > 1 else tokens[-1:]))
    require_one_float_dtype(sin_table=sin_table, cos_table=cos_table)
    require_shape("sin_table", sin_table, "positions", depth // 2)
    require_shape("cos_table", cos_table, *sin_table.shape)
    if out is not None:
        check_output("out", out, Result(input.shape, input.dtype))
    # Only the rows in use are joined: the tables may be far larger than the input.
    angles = cos_table.new_empty((*pos_ids.shape, depth))
    ops.embedding(pos_ids, cos_table, out=angles[..., : depth // 2], config=_UNMEASURED)
    ops.embedding(pos_ids, sin_table, out=angles[..., depth // 2 :], config=_UNMEASURED)
    rows = torch.arange(pos_ids.numel(), device=pos_ids.device).view(pos_ids.shape).expand(tokens)
    turned = input if out is input else input.clone(memory_format=torch.contiguous_format)
    rotate(rows, turned, None, angles.flatten(0, -2), depth, not is_neox)
    return turned if out is None or out is input else ops.copy(turned, out=out, config=_UNMEASURED)


def gelutanh_infinilm(gelu: Target, input: Tensor, out: Tensor | None = None) -> Any:
    """The tanh approximation of GELU."""
    return gelu(input, "tanh", out)


def rearrange_infinilm(copy: Target, input: Tensor, out: Tensor | None = None) -> Any:
    """Copies `input` to the layout of `out`."""
    return copy(input, False, out)


def zeros_infinilm(fill: Target, input: Tensor, out: Tensor | None = None) -> Any:
    """Zeroes `out`, which is by default like `input`."""
    return fill(input if out is None else out, 0, out)


TARGETS: dict[Callable[..., Any], str] = {
    rotary_embedding_infinilm: "rotary_embedding",
    gelutanh_infinilm: "gelu",
    rearrange_infinilm: "copy",
    zeros_infinilm: "fill",
}
