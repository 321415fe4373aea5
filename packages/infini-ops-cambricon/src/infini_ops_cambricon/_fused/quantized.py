"""Products of int8 weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_cambricon._fused.common import Run, vendor


def _why_not(weight: Tensor, out: Tensor) -> str | None:
    if weight.dtype is not torch.int8 or out.dtype is torch.float32:
        return "takes int8 weights, for a float16 or bfloat16 result"
    if not (weight.numel() and weight.is_contiguous()):
        return "the weight must be dense as `[N, K]`, and not empty"
    return None


def _multiply(
    x: Tensor, weight: Tensor, scales: tuple[Any, Tensor], bias: Any, out: Tensor
) -> None:
    x = x.contiguous().view(-1, x.shape[-1])
    x_scale, scale, bias = (None if t is None else t.contiguous() for t in (*scales, bias))
    out.copy_(vendor.scaled_matmul(x, weight, x_scale, scale, out.dtype, bias).view(out.shape))


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> None:
    scales = scale_a.flatten().expand(len(a)), scale_b.flatten().expand(b.shape[1])
    _multiply(a, b.T, scales, *rest)


def prepare_scaled_mm(call: Call, variant: str) -> Run | str:
    return _why_not(call["b"].T, call["out"]) or _scaled_mm


def _linear(input: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> None:
    scales = scales if scales.shape[1] > 1 else scales.flatten().float()
    _multiply(input, codes, (None, scales), rest[3], rest[-1])


def prepare_linear(call: Call, variant: str) -> Run | str:
    if reason := _why_not(call["codes"], call["out"]):
        return reason
    if any(call[name] is not None for name in ("zeros", "order", "factor")):
        return "takes no `zeros`, `order` or `factor`"
    if call["block_rows"] != 1:
        return "takes no `block_rows`"
    input, scales = call["input"], call["scales"]
    if scales.shape[1] > 1 and (
        input.shape[-1] % call["group_size"] or scales.dtype != input.dtype
    ):
        return "takes whole groups, with `scales` of the dtype of `input`"
    return _linear
