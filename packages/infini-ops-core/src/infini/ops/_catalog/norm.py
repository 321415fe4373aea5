"""Normalisations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops._catalog.common.requirements import (
    require_floating,
    require_one_float_dtype,
    require_real,
    require_rows,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always, scale_of
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Autocast,
    Call,
    Case,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    ShortForm,
    output,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import row_sizes

_HAS_FP32_RMS_NORM = torch.__version__ >= "2.9"


def _check(input: Tensor, weight: Tensor | None, **eps: Any) -> Result:
    require_rows("input", input)
    require_real(**eps)
    if weight is not None:
        require_floating("weight", weight)
        if tuple(weight.shape) != tuple(input.shape[-1:]):
            raise ArgumentValueError(
                f"`weight` has shape {list(weight.shape)}, but the last dimension of `input` needs "
                f"{list(input.shape[-1:])}"
            )
    return Result(input.shape, input.dtype)


def _check_sum(input: Tensor, residual: Tensor, weight: Tensor | None, **eps: Any) -> Result:
    require_one_float_dtype(input=input, residual=residual)
    require_shape("residual", residual, *input.shape)
    return _check(input, weight, **eps)


def _infer_fused(input: Tensor, residual: Tensor, weight: Any, epsilon: Any) -> tuple[Result, ...]:
    _check_sum(input, residual, weight, epsilon=epsilon)
    return ()


def normalize(input: Tensor, eps: float) -> Tensor:
    wide = widen(input)
    return wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * widen(weight)


def _norm_and_sum(
    input: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *_: Tensor
) -> tuple[Tensor, Tensor]:
    """The norm is of the sum as it is stored, so it equals `rms_norm` of that."""
    total = input + residual
    return _weighted(normalize(total, eps), weight), total


def _input_gradient(grad: Tensor, input: Tensor, weight: Any, eps: float, *_: Any) -> Tensor:
    wide, grad = widen(input), _weighted(widen(grad), weight)
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    norm = wide * scale
    return (grad - norm * (grad * norm).mean(-1, keepdim=True)) * scale


def _weight_gradient(grad: Tensor, input: Tensor, weight: Any, eps: float, *_: Any) -> Tensor:
    return grad * normalize(input, eps)


def _of_sum(formula: Callable[..., Tensor], grads: Any, arguments: Any) -> Tensor:
    _, _, weight, eps, _, total = arguments
    return formula(grads[0], total, weight, eps)


_ADDEND_GRADIENT = Gradient(
    lambda grads, *arguments: _of_sum(_input_gradient, grads, arguments) + grads[1],
    ("weight", "residual_out"),
)


def _rms_norm_samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((1,), (13, 4), (7, 32, 128), (3, 577), (300, 1032), (2, 40000)):
        yield {"input": make(*rows, width), "weight": make(width)}
    yield {"input": make(5, 4096), "weight": make(4096).float(), "eps": 0.5}
    yield {"input": make(3, 136), "weight": None}


def _sum_samples(make: Make, eps: str) -> Iterator[dict[str, Any]]:
    yield {"input": make(3, 136), "residual": make(3, 136), "weight": None, eps: 0.01}
    for shape in ((1,), (13, 4), (3, 577), (2, 5, 128), (2, 131072)):
        weight = make(shape[-1]).float() if len(shape) > 2 else make(shape[-1])
        yield {"input": make(*shape), "residual": make(*shape), "weight": weight, eps: 0.01}


def _direct_rms_norm(call: Call) -> Run | None:
    given, shape = call["weight"], tuple(call["input"].shape[-1:])
    if _HAS_FP32_RMS_NORM and (given is None or given.dtype == call["input"].dtype):
        return lambda input, weight, eps, out: out.copy_(torch.rms_norm(input, shape, weight, eps))
    if given is None:
        return None
    return lambda input, weight, eps, out: torch.mul(normalize(input, eps), weight, out=out)


def _eager_rms_norm(input: Any, weight: Any, eps: float, out: Any) -> Any:
    if hasattr(functional, "rms_norm"):
        return torch.rms_norm(input, input.shape[-1:], weight, eps)
    return input * (input.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _eager_add_rms_norm(input: Tensor, residual: Tensor, *rest: Any) -> Any:
    return _eager_rms_norm(torch.add(input, residual, out=rest[-1]), *rest[:-1])


def _eager_fused(input: Tensor, residual: Tensor, weight: Any, eps: float) -> Any:
    return _eager_rms_norm(residual.add_(input), weight, eps, input)


def _rms_norm_cases(device: torch.device) -> list[Case]:
    dtype, row, block, _ = scale_of(device)
    return [Case("rms_norm", dtype, (shape, shape[1:])) for shape in (row, block)]


_EPS_TRIALS = (1e-6, 2.5)
_WEIGHT = Parameter("weight", nullable=True, nullable_since=2)

DECLARATIONS = (
    Declaration(
        "rms_norm",
        "`input / sqrt(mean(input ** 2) + eps) * weight` over the last dimension",
        (
            Parameter("input", in_place=True),
            _WEIGHT,
            Parameter("eps", Kind.NUMBER, 1e-6, trials=_EPS_TRIALS),
            output(),
        ),
        infer=lambda input, weight, eps, out: (_check(input, weight, eps=eps),),
        reference=lambda input, weight, eps, out: (_weighted(normalize(input, eps), weight),),
        sizes=row_sizes,
        flops=lambda input, *_: 4 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_rms_norm_samples,
        short_forms=(ShortForm(("input", "weight", "out")),),
        details="In all three RMS norms, `weight` may be fp32 or `None`.",
        direct=_direct_rms_norm,
        eager=always(_eager_rms_norm),
        cases=_rms_norm_cases,
        gradients={
            "input": Gradient(_input_gradient, ("input", "weight")),
            "weight": Gradient(_weight_gradient, ("input",)),
        },
        autocast=Autocast(widens_like="rms_norm"),
    ),
    Declaration(
        "add_rms_norm",
        "the RMS norm of `input + residual`, and that sum",
        (
            Parameter("input", in_place=True),
            Parameter("residual", in_place=True),
            _WEIGHT,
            Parameter("eps", Kind.NUMBER, 1e-6, none_is_default=True, trials=_EPS_TRIALS),
            output(),
            output("residual_out"),
        ),
        infer=lambda input, residual, weight, eps, *_: (
            (_check_sum(input, residual, weight, eps=eps),) * 2
        ),
        reference=_norm_and_sum,
        sizes=row_sizes,
        flops=lambda input, *_: 5 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=lambda make: _sum_samples(make, "eps"),
        short_forms=(ShortForm(("input", "residual", "weight", "out", "residual_out")),),
        details="The norm is of the sum as it is stored. `eps` may be `None`.",
        eager=always(_eager_add_rms_norm),
        gradients={
            "input": _ADDEND_GRADIENT,
            "residual": _ADDEND_GRADIENT,
            "weight": Gradient(
                lambda grads, *arguments: _of_sum(_weight_gradient, grads, arguments),
                ("residual_out",),
            ),
        },
        autocast=Autocast(widens_like="rms_norm", promotes=("input", "residual")),
    ),
    Declaration(
        "fused_add_rms_norm",
        "`input + residual` into `residual`, and its RMS norm into `input`",
        (
            Parameter("input", mutated=True),
            Parameter("residual", mutated=True),
            Parameter("weight", nullable=True),
            Parameter("epsilon", Kind.NUMBER, trials=_EPS_TRIALS),
        ),
        infer=_infer_fused,
        reference=_norm_and_sum,
        sizes=row_sizes,
        flops=lambda input, *_: 5 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=lambda make: _sum_samples(make, "epsilon"),
        eager=always(_eager_fused),
    ),
)
