"""The RMS norm that follows linear attention, with its gate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_one_float_dtype,
    require_real,
    require_rows,
    require_shape,
)
from infini.ops._catalog.common.shorthand import shared_gradients
from infini.ops._catalog.norm import EPS, scaled_rms_norm
from infini.ops.declare import Accuracy, Declaration, Make, Parameter, Result, output
from infini.ops.declare._dtypes import FLOATS, widen
from infini.ops.declare._sizes import row_sizes

_INPUTS = ("x", "g", "weight", "bias")


def _infer(x: Tensor, g: Tensor, weight: Any, bias: Any, eps: Any, _: Any) -> tuple[Result]:
    require_rows("x", x)
    require_one_float_dtype(x=x, g=g)
    require_shape("g", g, *x.shape)
    require_real(eps=eps)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require_floating(name, tensor)
            require_shape(name, tensor, x.shape[-1])
    return (Result(x.shape, x.dtype),)


def _reference(x: Tensor, g: Tensor, weight: Any, bias: Any, eps: Any, _: Any) -> tuple[Tensor]:
    norm = scaled_rms_norm(x, weight, eps, 0)
    return ((norm if bias is None else norm + bias) * functional.silu(widen(g)),)


def _gradients(grad: Tensor, x: Tensor, g: Tensor, weight: Any, bias: Any, eps: Any, _: Any) -> Any:
    norm = ops.rms_norm(x, weight, eps).to(x.dtype)
    norm = norm if bias is None else (norm + bias).to(x.dtype)
    norm_grad, g_grad = ops.gated_activation_backward(grad, norm, g)
    found: Any = ops.rms_norm_backward(norm_grad, x, weight, eps)
    x_grad, weight_grad = (found, None) if weight is None else found
    return x_grad, g_grad, weight_grad, None if bias is None else widen(norm_grad)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((3, 4, 128), (13, 5), (2, 40000)):
        yield {"x": make(*rows, width), "g": make(*rows, width), "weight": make(width)}
    wide = {"weight": make(72).float(), "bias": make(72).float()}
    yield {"x": make(3, 72), "g": make(3, 72), "eps": 0.5} | wide
    yield {"x": make(7), "g": make(7), "weight": None}


DECLARATIONS = (
    Declaration(
        "rms_norm_gated",
        "`(rms_norm(x, weight) + bias) * silu(g)`, rounded once",
        (
            Parameter("x", in_place=True),
            Parameter("g", in_place=True),
            Parameter("weight", nullable=True),
            Parameter("bias", default=None),
            EPS,
            output(),
        ),
        infer=_infer,
        reference=_reference,
        samples=_samples,
        dtypes=(*FLOATS, torch.float64),
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
        flops=lambda x, *_: 8 * x.numel(),
        gradients=shared_gradients(_gradients, _INPUTS, *_INPUTS),
    ),
)
