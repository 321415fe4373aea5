"""The norms' backward passes. Each finds its row's statistics again, so none are kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog import norm
from infini.ops._catalog.common.requirements import require_alike, require_floating, require_shape
from infini.ops.declare import Call, Declaration, Kind, Make, Parameter, Result, Run, output
from infini.ops.declare._dtypes import FLOATS, widen
from infini.ops.declare._sizes import row_sizes

_SHAPES = ((13, 4), (72,), (7, 32, 128), (3, 577), (300, 1032))


def _like(*tensors: Tensor | None) -> tuple[Result, ...]:
    return tuple(Result(t.shape, t.dtype) for t in tensors if t is not None)


def _over_rows(values: Tensor) -> Tensor:
    return values[None].sum(tuple(range(values.dim())))


def _gradients(
    grad: Tensor, values: Tensor, factors: Tensor | None, eps: float
) -> tuple[Tensor, list[Tensor]]:
    """Of an RMS norm of wide `values`: theirs, and that of any `factors`."""
    scale = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = values * scale
    products, weighted = grad * unit, grad if factors is None else grad * factors
    along = (products if factors is None else products * factors).mean(-1, keepdim=True)
    of_factors = [] if factors is None else [_over_rows(products)]
    return torch.addcmul(weighted, unit, along, value=-1) * scale, of_factors


def _infer_rms(
    grad: Tensor, input: Tensor, weight: Any, eps: Any, offset: Any, residual_grad: Any, *_: Any
) -> tuple[Result, ...]:
    norm.check_norm(input, weight, eps=eps)
    require_alike(input=input, grad=grad, residual_grad=residual_grad)
    return _like(input, weight)


def _rms(
    grad: Tensor, input: Tensor, weight: Any, eps: Any, offset: Any, residual_grad: Any, *_: Any
) -> tuple[Tensor, ...]:
    factors = None if weight is None else widen(weight) + offset
    of_input, rest = _gradients(widen(grad), widen(input), factors, eps)
    return of_input if residual_grad is None else of_input + residual_grad, *rest


def _rms_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in _SHAPES:
        yield {"grad": make(*shape), "input": make(*shape), "weight": make(shape[-1])}
    for rest in (
        {"weight": None, "eps": 0.5},
        {"weight": make(136).float(), "weight_offset": 1.0, "residual_grad": make(3, 136)},
    ):
        yield {"grad": make(3, 136), "input": make(3, 136)} | rest


def _infer_layer(
    grad: Tensor, input: Tensor, weight: Any, bias: Any, eps: Any, *_: Any
) -> tuple[Result, ...]:
    norm.check_norm(input, weight, eps=eps)
    require_alike(input=input, grad=grad)
    if bias is not None:
        require_floating("bias", bias)
        require_shape("bias", bias, input.shape[-1])
    return _like(input, weight, bias)


def _layer(
    grad: Tensor, input: Tensor, weight: Any, bias: Any, eps: Any, *_: Any
) -> tuple[Tensor, ...]:
    def centred(values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdim=True)

    grad, factors = widen(grad), None if weight is None else widen(weight)
    of_centred, rest = _gradients(grad, centred(widen(input)), factors, eps)
    return centred(of_centred), *rest, *([] if bias is None else [_over_rows(grad)])


def _direct_layer(call: Call) -> Run | None:
    """On the CPU, torch's kernel would sum 16-bit gradients in 16 bits."""
    input, *affine = call.arguments[1:4]
    if any(t is None or t.dtype is not input.dtype for t in affine) or input.numel() == 0:
        return None
    if input.is_cpu and input.itemsize < 4:
        return None

    def run(grad: Tensor, input: Tensor, weight: Tensor, bias: Any, eps: float, *_: Any) -> Any:
        shape = input.shape[-1:]
        statistics = torch.native_layer_norm(input, shape, None, None, eps)[1:]
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(grad.contiguous(), input, shape, *statistics, weight, bias, [True] * 3)

    return run


def _layer_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"grad": make(3, 136), "input": make(3, 136) + 20, "eps": 0.5}
    yield {"grad": make(5, 64), "input": make(5, 64), "bias": make(64).float()}
    for *rows, width in _SHAPES:
        affine = {"weight": make(width), "bias": make(width)}
        yield {"grad": make(*rows, width), "input": make(*rows, width)} | affine
    yield {"grad": make(5, 64), "input": make(5, 64), "weight": make(64)}


_OUTPUTS = output("input_grad"), output("weight_grad", only_with="weight")
_SHARED: dict[str, Any] = {
    "dtypes": (*FLOATS, torch.float64),
    "sizes": row_sizes,
    "flops": lambda grad, *_: 11 * grad.numel(),
    "differentiates_reference": True,
}

DECLARATIONS = (
    Declaration(
        "rms_norm_backward",
        "the gradients of `rms_norm`'s `input` and `weight`, from that of its result",
        (
            *map(Parameter, ("grad", "input")),
            Parameter("weight", nullable=True),
            norm.EPS,
            norm.WEIGHT_OFFSET,
            Parameter("residual_grad", default=None),
            *_OUTPUTS,
        ),
        infer=_infer_rms,
        reference=_rms,
        samples=_rms_samples,
        details="`residual_grad` is added to the first, as `add_rms_norm` needs.",
        **_SHARED,
    ),
    Declaration(
        "layer_norm_backward",
        "the gradients of `layer_norm`'s `input`, `weight` and `bias`, over the last dimension",
        (
            *map(Parameter, ("grad", "input")),
            *(Parameter(name, default=None) for name in ("weight", "bias")),
            Parameter("eps", Kind.NUMBER, 1e-5, trials=norm.EPS.trials),
            *_OUTPUTS,
            output("bias_grad", only_with="bias"),
        ),
        infer=_infer_layer,
        reference=_layer,
        samples=_layer_samples,
        direct=_direct_layer,
        **_SHARED,
    ),
)
