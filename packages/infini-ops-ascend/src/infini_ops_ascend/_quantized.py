"""Slot 1: torch_npu's products of int8 weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_ascend._admission import HALVES, MAX_INNER, Run, implementation
from infini_ops_ascend._system import torch_npu


def _why_not(weight: Tensor, out: Tensor) -> str | None:
    if weight.dtype is not torch.int8 or out.dtype not in HALVES:
        return "takes int8 weights, for a float16 or bfloat16 result"
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        return "the weight must be dense, or dense and transposed"
    if not weight.numel() or max(weight.shape) > MAX_INNER:
        return f"takes a weight with sides of 1 to {MAX_INNER}"
    return None


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> None:
    bias, out = rest
    result = torch_npu().npu_quant_matmul(
        a.contiguous(),
        b,
        scale_b.flatten().contiguous(),
        pertoken_scale=scale_a.flatten().expand(len(a)).contiguous(),
        bias=None if bias is None else bias.contiguous(),
        output_dtype=out.dtype,
    )
    out.copy_(result)


def _linear(input: Tensor, codes: Tensor, scales: Tensor, zeros: Any, *rest: Any) -> None:
    _, _, bias, _, group_size, _, out = rest

    def by_column(tensor: Tensor) -> Tensor:
        """Transposed in memory if the weight is."""
        tensor = tensor.to(input.dtype)
        return tensor.contiguous().T if codes.is_contiguous() else tensor.T.contiguous()

    if bias is not None:
        bias = (bias.float() if input.dtype is torch.bfloat16 else bias).contiguous()
    result = torch_npu().npu_weight_quant_batchmatmul(
        input.reshape(-1, input.shape[-1]).contiguous(),
        codes.T,
        by_column(scales),
        None if zeros is None else by_column(-zeros.float()),  # It is added.
        bias=bias,
        antiquant_group_size=group_size if scales.shape[1] > 1 else 0,
    )
    out.copy_(result.view(out.shape))


def _prepare_linear(call: Call) -> Run | str:
    if reason := _why_not(call["codes"], call["out"]):
        return reason
    if call["order"] is not None or call["factor"] is not None or call["block_rows"] != 1:
        return "takes no `order`, `factor` or `block_rows`"
    if call["scales"].shape[1] > 1 and call["group_size"] % 32:
        return "`group_size` must be a multiple of 32"
    # They are rounded to the input's dtype, and only bf16 has the range for any.
    if call["input"].dtype not in (call["scales"].dtype, torch.bfloat16):
        return "a float16 input needs float16 `scales`"
    return _linear


IMPLEMENTATIONS = (
    implementation(
        "cutlass_scaled_mm", 1, "fused", lambda call: _why_not(call["b"], call["out"]) or _scaled_mm
    ),
    implementation("dequantized_linear", 1, "fused", _prepare_linear),
)
