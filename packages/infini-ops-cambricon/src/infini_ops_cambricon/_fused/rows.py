"""Norms and activations."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_cambricon._fused.common import Run, dense_output, vendor


def _rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1] if tensor.dim() else 1)


def _normalize(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    out: Tensor,
    residual_out: Tensor | None,
) -> None:
    # The vendor's `out` may be its input; nothing says that it may be the residual.
    with dense_output(out, residual) as dense:
        added = None if residual is None else _rows(residual)
        gamma = None if weight is None else weight.contiguous()
        keeps_sum = residual_out is not None
        results = vendor.fused_rms_norm(
            _rows(input), added, gamma, None, None, float(eps), keeps_sum, None, _rows(dense)
        )
    if residual_out is not None:
        residual_out.copy_(results[1].view(input.shape))


_NORMS: dict[str, Run] = {
    "rms_norm": lambda input, weight, eps, out: _normalize(input, None, weight, eps, out, None),
    "add_rms_norm": _normalize,
    "fused_add_rms_norm": lambda input, residual, weight, eps: _normalize(
        input, residual, weight, eps, input, residual
    ),
}


def prepare_norm(call: Call, variant: str) -> Run | str:
    if call["weight"] is not None and call["weight"].dtype != call["input"].dtype:
        return "`weight` must have the dtype of `input`"
    return _NORMS[call.operator]


def _layer_norm(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor, *_: Any
) -> None:
    affine = weight.contiguous(), bias.contiguous()
    result = vendor.fused_layer_norm(_rows(input), None, *affine, None, float(eps), False)
    out.copy_(result.view(out.shape))


def prepare_layer_norm(call: Call, variant: str) -> Run | str:
    dtype, affine = call["input"].dtype, (call["weight"], call["bias"])
    if any(tensor is None or tensor.dim() != 1 or tensor.dtype != dtype for tensor in affine):
        return "needs a `weight` and a `bias` of one dimension, and of the dtype of `input`"
    return _layer_norm


def takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def activation_mode(name: str, approximate: str, is_gated: bool) -> list[Any] | str:
    """What `active` takes after its input, or why it cannot compute this."""
    if takes(vendor.active, "gelu_approximate"):
        coefficient, is_precise = 1.0, True
        return [name, is_gated, coefficient, is_precise, approximate]
    if name == "gelu":
        return "this `torch_mlu_ops` cannot be told which GELU to compute"
    return [name, is_gated]


def prepare_activation(call: Call, variant: str) -> Run | str:
    name, _, gating = call.operator.partition("_")
    mode = activation_mode(name, call["approximate"] if name == "gelu" else "none", bool(gating))
    if isinstance(mode, str):
        return mode

    def run(input: Tensor, *rest: Any) -> None:
        out = rest[-1]
        out.copy_(vendor.active(_rows(input), *mode).view(out.shape))

    return run
