"""Backward passes that read their tensors once, and give all their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from infini.ops._catalog import norm
from infini.ops._catalog.common.requirements import require_one_float_dtype, require_shape
from infini.ops._catalog.common.shorthand import always
from infini.ops.declare import Declaration, Make, Parameter, Result, output
from infini.ops.declare._declaration import Accuracy
from infini.ops.declare._dtypes import FLOATS, widen
from infini.ops.declare._sizes import coarse_shape, row_sizes


def _require_alike(**tensors: Tensor) -> Result:
    require_one_float_dtype(**tensors)
    for name, tensor in tensors.items():
        require_shape(name, tensor, *tensors["input"].shape)
    return Result(tensors["input"].shape, tensors["input"].dtype)


def _infer_norm(grad: Tensor, input: Tensor, weight: Any, eps: Any, *_: Any) -> tuple[Result, ...]:
    norm.check_norm(input, weight, eps=eps)
    result = _require_alike(input=input, grad=grad)
    return (result,) if weight is None else (result, Result(weight.shape, weight.dtype))


def _norm(grad: Tensor, input: Tensor, weight: Any, eps: float, offset: float, *_: Any) -> Any:
    grad = widen(grad)
    if weight is None:
        return (norm.input_gradient(grad, input, None, eps),)
    by_row = (grad * norm.normalize(input, eps))[None]
    total = by_row.sum(tuple(range(input.dim())))
    return norm.input_gradient(grad, input, widen(weight) + offset, eps), total


def _norm_samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((13, 4), (72,), (7, 32, 128), (3, 577), (300, 1032)):
        yield {"grad": make(*rows, width), "input": make(*rows, width), "weight": make(width)}
    for weight, rest in ((make(136).float(), {"weight_offset": 1.0}), (None, {"eps": 0.5})):
        yield {"grad": make(3, 136), "input": make(3, 136), "weight": weight} | rest


def _swiglu(grad: Tensor, input: Tensor, gate: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    grad, gate = widen(grad), widen(gate)
    share = gate.sigmoid()
    return grad * gate * share, grad * input * share * (1 + gate * (1 - share))


def _direct_swiglu(grad: Tensor, input: Tensor, gate: Tensor, *outputs: Tensor) -> None:
    torch.mul(grad, silu(gate), out=outputs[0])
    torch.ops.aten.silu_backward.grad_input(grad * input, gate, grad_input=outputs[1])


DECLARATIONS = (
    Declaration(
        "rms_norm_backward",
        "the gradients of `rms_norm`'s `input` and `weight`, from that of its result",
        (
            *map(Parameter, ("grad", "input")),
            Parameter("weight", nullable=True),
            norm.EPS,
            norm.WEIGHT_OFFSET,
            output("input_grad"),
            output("weight_grad", only_with="weight"),
        ),
        infer=_infer_norm,
        reference=_norm,
        samples=_norm_samples,
        dtypes=(*FLOATS, torch.float64),
        sizes=row_sizes,
        flops=lambda grad, *_: 11 * grad.numel(),
        differentiates_reference=True,
    ),
    Declaration(
        "swiglu_backward",
        "the gradients of `swiglu`'s `input` and `gate`, from that of its result",
        (*map(Parameter, ("grad", "input", "gate")), output("input_grad"), output("gate_grad")),
        infer=lambda grad, input, gate, *_: (
            (_require_alike(input=input, gate=gate, grad=grad),) * 2
        ),
        reference=_swiglu,
        samples=lambda make: (
            {name: make(*shape) for name in ("grad", "input", "gate")}
            for shape in ((13, 4), (3, 577), (2, 70, 72), (1,), ())
        ),
        dtypes=(*FLOATS, torch.float64),
        accuracy=Accuracy.POINTWISE,
        sizes=lambda grad, *_: {"shape": coarse_shape(grad)},
        direct=always(_direct_swiglu),
        flops=lambda grad, *_: 10 * grad.numel(),
        differentiates_reference=True,
    ),
)
