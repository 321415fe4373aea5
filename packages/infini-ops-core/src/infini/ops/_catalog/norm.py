"""Normalisations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_one_float_dtype,
    require_real,
    require_rows,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always, scale_of, shared_gradients
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Autocast,
    Call,
    Case,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    ShortForm,
    output,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import bucket, row_sizes

_HAS_FP32_RMS_NORM = torch.__version__ >= "2.9"


def check_norm(input: Tensor, weight: Tensor | None, **eps: Any) -> Result:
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
    return check_norm(input, weight, **eps)


def _infer_fused(input: Tensor, residual: Tensor, weight: Any, epsilon: Any) -> tuple[Result, ...]:
    _check_sum(input, residual, weight, epsilon=epsilon)
    return ()


def normalize(input: Tensor, eps: float) -> Tensor:
    wide = widen(input)
    return wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * widen(weight)


def _offset(weight: Tensor | None, offset: float) -> Tensor | None:
    return weight if weight is None or not offset else widen(weight) + offset


def scaled_rms_norm(input: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    return _weighted(normalize(input, eps), _offset(weight, offset))


def _norm_and_sum(
    input: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *_: Tensor
) -> tuple[Tensor, Tensor]:
    """The norm is of the sum as it is stored, so it equals `rms_norm` of that."""
    total = input + residual
    return _weighted(normalize(total, eps), weight), total


def _rms_gradients(grad: Tensor, input: Tensor, weight: Any, eps: float, *rest: Any) -> Any:
    found = ops.rms_norm_backward(grad, input, weight, eps, rest[-1])
    return (found,) if weight is None else found


def _sum_gradients(grads: Any, _: Any, __: Any, weight: Any, eps: float, *outputs: Any) -> Any:
    found: Any = ops.rms_norm_backward(grads[0], outputs[1], weight, eps, residual_grad=grads[1])
    return (found, found) if weight is None else (found[0], *found)


def _recorded_in_place(input: Tensor, residual: Tensor, weight: Any, epsilon: float) -> None:
    result, total = ops.add_rms_norm(input, residual, weight, epsilon)
    residual.copy_(total)
    input.copy_(result)


def _rms_norm_samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((1,), (13, 4), (7, 32, 128), (3, 577), (300, 1032), (2, 40000)):
        yield {"input": make(*rows, width), "weight": make(width)}
    yield {"input": make(5, 4096), "weight": make(4096).float(), "eps": 0.5}
    yield {"input": make(3, 136), "weight": None}
    for width in (136, 7):
        yield {"input": make(3, width), "weight": make(width), "weight_offset": 1.0}


def _sum_samples(make: Make, eps: str) -> Iterator[dict[str, Any]]:
    yield {"input": make(3, 136), "residual": make(3, 136), "weight": None, eps: 0.01}
    for shape in ((1,), (13, 4), (3, 577), (2, 5, 128), (2, 131072)):
        weight = make(shape[-1]).float() if len(shape) > 2 else make(shape[-1])
        yield {"input": make(*shape), "residual": make(*shape), "weight": weight, eps: 0.01}


def _direct_rms_norm(call: Call) -> Run | None:
    given, shape = call["weight"], tuple(call["input"].shape[-1:])
    if call["weight_offset"]:
        return None
    if _HAS_FP32_RMS_NORM and (given is None or given.dtype == call["input"].dtype):
        return lambda input, weight, eps, out, _: out.copy_(
            torch.rms_norm(input, shape, weight, eps)
        )
    if given is None:
        return None
    return lambda input, weight, eps, out, _: torch.mul(normalize(input, eps), weight, out=out)


def _eager_rms_norm(input: Any, weight: Any, eps: float, out: Any, offset: float = 0) -> Any:
    if offset and weight is not None:
        weight = weight + offset
    if hasattr(functional, "rms_norm"):
        return torch.rms_norm(input, input.shape[-1:], weight, eps)
    return input * (input.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _eager_add_rms_norm(input: Tensor, residual: Tensor, *rest: Any) -> Any:
    return _eager_rms_norm(torch.add(input, residual, out=rest[-1]), *rest[:-1])


def _eager_fused(input: Tensor, residual: Tensor, weight: Any, eps: float) -> Any:
    return _eager_rms_norm(residual.add_(input), weight, eps, input)


def _normalized_shape(input: Tensor, weight: Any, bias: Any, given: Any) -> tuple[int, ...]:
    affine = bias if weight is None else weight
    if given is not None:
        return tuple(given)
    return tuple(input.shape[-1:] if affine is None else affine.shape)


def _infer_layer_norm(
    input: Tensor, weight: Any, bias: Any, eps: Any, out: Any, given: Any
) -> tuple[Result]:
    require_rows("input", input)
    require_real(eps=eps)
    shape = _normalized_shape(input, weight, bias, given)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ArgumentValueError(
            f"`input` has shape {list(input.shape)}, which does not end in the dimensions to "
            f"normalise, {list(shape)}"
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require_floating(name, tensor)
            require_shape(name, tensor, *shape)
    return (Result(input.shape, input.dtype),)


def _layer_norm(input: Tensor, weight: Any, bias: Any, eps: float, _: Any, given: Any) -> Tensor:
    wide = widen(input)
    shape = _normalized_shape(input, weight, bias, given)
    weight, bias = (None if tensor is None else tensor.to(wide.dtype) for tensor in (weight, bias))
    if weight is None and bias is not None:  # Torch's second derivative on CUDA needs a weight.
        weight = torch.ones_like(bias)
    return torch.layer_norm(wide, shape, weight, bias, eps)


def _direct_layer_norm(call: Call) -> Run | None:
    input, weight, bias, *_, given = call.arguments
    if any(tensor is not None and tensor.dtype != input.dtype for tensor in (weight, bias)):
        return None
    shape = _normalized_shape(input, weight, bias, given)

    def run(input: Tensor, weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
        with _torch_probes.without_autocast():
            return torch.layer_norm(input, shape, weight, bias, eps)

    return run


def _eager_layer_norm(call: Call) -> Run:
    input, weight, bias, *_, given = call.arguments
    shape = _normalized_shape(input, weight, bias, given)
    return lambda input, weight, bias, eps, *_: torch.layer_norm(input, shape, weight, bias, eps)


def _layer_gradients(
    grad: Tensor, input: Tensor, weight: Any, bias: Any, eps: float, _: Any, given: Any
) -> Any:
    rank, tensors = len(_normalized_shape(input, weight, bias, given)), (input, weight, bias)
    if rank == 1 and weight is not None:
        return ops.layer_norm_backward(grad, input, weight, bias, eps)
    flat: Any = [t if t is None else t.flatten(-rank) for t in (grad, *tensors)]
    found: Any = ops.layer_norm_backward(flat[0], flat[1], flat[2], flat[3], eps)
    rest = iter(found if isinstance(found, tuple) else (found,))
    return [None if tensor is None else next(rest).view(tensor.shape) for tensor in tensors]


def _layer_norm_sizes(input: Tensor, weight: Any, bias: Any, *rest: Any) -> dict[str, int]:
    rank = len(_normalized_shape(input, weight, bias, rest[-1]))
    return {"rows": bucket(input.shape[:-rank].numel()), "width": input.shape[-rank:].numel()}


def _layer_norm_samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((13, 4), (7, 5, 128), (1,), (3, 577), (300, 72), (2, 40000)):
        yield {"input": make(*rows, width), "weight": make(width), "bias": make(width)}
    yield {"input": make(3, 136) + 20, "eps": 0.5}
    yield {"input": make(5, 64), "weight": make(64).float(), "bias": make(64).float()}
    yield {"input": make(5, 64), "weight": make(64), "normalized_shape": [64]}
    yield {"input": make(5, 64), "bias": make(64).float()}
    yield {"input": make(2, 3, 8), "weight": make(3, 8)}
    yield {"input": make(2, 3, 8), "normalized_shape": (3, 8)}


def _layer_norm_cases(device: torch.device) -> list[Case]:
    dtype, _, block, _ = scale_of(device)
    return [Case("layer_norm", dtype, (block, block[1:], block[1:]))]


def _rms_norm_cases(device: torch.device) -> list[Case]:
    dtype, row, block, _ = scale_of(device)
    return [Case("rms_norm", dtype, (shape, shape[1:])) for shape in (row, block)]


_LAYER_INPUTS = ("input", "weight", "bias")
_EPS_TRIALS = (1e-6, 2.5)
_WEIGHT = Parameter("weight", nullable=True, nullable_since=2)
EPS = Parameter("eps", Kind.NUMBER, 1e-6, trials=_EPS_TRIALS)
WEIGHT_OFFSET = Parameter("weight_offset", Kind.SETTING, 0.0)

DECLARATIONS = (
    Declaration(
        "rms_norm",
        "`input / sqrt(mean(input ** 2) + eps) * weight` over the last dimension",
        (
            Parameter("input", in_place=True),
            _WEIGHT,
            EPS,
            output(),
            Parameter("weight_offset", Kind.SETTING, 0.0, since=3, keyword_only=True),
        ),
        infer=lambda input, weight, eps, *_: (check_norm(input, weight, eps=eps),),
        reference=lambda input, weight, eps, _, offset: (
            scaled_rms_norm(input, weight, eps, offset),
        ),
        sizes=row_sizes,
        flops=lambda input, *_: 4 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_rms_norm_samples,
        short_forms=(ShortForm(("input", "weight", "out")),),
        details=(
            "In all three RMS norms, `weight` may be fp32 or `None`. `weight_offset` is added to "
            "it in fp32; Gemma's is 1."
        ),
        direct=_direct_rms_norm,
        eager=always(_eager_rms_norm),
        cases=_rms_norm_cases,
        gradients=shared_gradients(_rms_gradients, ("input", "weight"), "input", "weight"),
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
        gradients=shared_gradients(
            _sum_gradients, ("input", "residual", "weight"), "weight", "residual_out"
        ),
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
        recorded=_recorded_in_place,
    ),
    Declaration(
        "layer_norm",
        "`(input - mean) / sqrt(variance + eps) * weight + bias`",
        (
            Parameter("input", in_place=True),
            Parameter("weight", default=None),
            Parameter("bias", default=None),
            Parameter("eps", Kind.NUMBER, 1e-5, trials=_EPS_TRIALS),
            output(),
            Parameter("normalized_shape", Kind.INTEGERS, None, keyword_only=True),
        ),
        infer=_infer_layer_norm,
        reference=lambda *arguments: (_layer_norm(*arguments),),
        samples=_layer_norm_samples,
        details=(
            "It is over `normalized_shape`, or else the shape of `weight` or `bias`, which may be "
            "fp32, or else the last dimension. Torch's order works too, with any keywords."
        ),
        short_forms=(
            ShortForm(("input", "normalized_shape", "weight", "bias", "eps", "out"), least=2),
        ),
        accuracy=Accuracy.POINTWISE,
        sizes=_layer_norm_sizes,
        direct=_direct_layer_norm,
        flops=lambda input, *_: 7 * input.numel(),
        eager=_eager_layer_norm,
        cases=_layer_norm_cases,
        gradients=shared_gradients(_layer_gradients, _LAYER_INPUTS, *_LAYER_INPUTS),
        autocast=Autocast(widens_like="layer_norm"),
    ),
)
