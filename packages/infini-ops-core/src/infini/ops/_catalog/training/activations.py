"""The backward passes of the gated activations and of the softmaxes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops._catalog.common.requirements import (
    require_alike,
    require_choice,
    require_dimension,
    require_real,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._catalog.softmax import hidden_columns
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Kind, Make, Parameter, Result, output
from infini.ops.declare._dtypes import FLOATS, widen
from infini.ops.declare._sizes import coarse_shape, reduction_sizes

_ATEN: Any = torch.ops.aten
_APPROXIMATIONS = {"silu": None, "gelu": "none", "gelu_tanh": "tanh"}


def _infer_gated(grad: Tensor, input: Tensor, gate: Tensor, activation: str, *_: Any) -> Any:
    require_alike(input=input, gate=gate, grad=grad)
    require_choice("activation", activation, tuple(_APPROXIMATIONS))
    return (Result(input.shape, input.dtype),) * 2


def _in_torchs_kernels(grad: Tensor, input: Tensor, gate: Tensor, activation: str, *_: Any) -> Any:
    if (form := _APPROXIMATIONS[activation]) is None:
        return grad * functional.silu(gate), _ATEN.silu_backward(grad * input, gate)
    of_gate = _ATEN.gelu_backward(grad * input, gate, approximate=form)
    return grad * functional.gelu(gate, approximate=form), of_gate


def _gated(grad: Tensor, input: Tensor, gate: Tensor, activation: str, *_: Any) -> Any:
    grad, input, gate = map(widen, (grad, input, gate))
    if activation != "silu":
        return _in_torchs_kernels(grad, input, gate, activation)
    share = gate.sigmoid()  # Torch's kernel has no gradient of its own.
    return grad * gate * share, grad * input * share * (1 + gate * (1 - share))


def _gated_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((13, 4), (3, 577), (2, 70, 72), (1,), ()):
        yield {name: make(*shape) for name in ("grad", "input", "gate")}
    for activation in ("gelu", "gelu_tanh"):
        yield {name: make(3, 136) for name in ("grad", "input", "gate")} | {
            "activation": activation
        }


def _infer_softmax(
    grad: Tensor, result: Tensor, dim: int, scale: Any, causal: bool, _: Any
) -> tuple[Result]:
    require_alike(result=result, grad=grad)
    require_dimension(dim, result)
    require_real(scale=scale)
    if causal and (result.dim() < 2 or dim not in (-1, result.dim() - 1)):
        raise ArgumentValueError("`causal` is for the last dimension of `[..., Q, K]`")
    return (Result(result.shape, result.dtype),)


def _softmax(grad: Tensor, result: Tensor, dim: int, scale: Any, causal: bool, _: Any) -> Tensor:
    if causal:  # A hidden column's gradient may be infinite, as that of `log(result)` is.
        grad = grad.masked_fill(hidden_columns(result), 0)
    found = torch._softmax_backward_data(grad, result, dim, result.dtype)
    return found if scale == 1 else found * scale


def _softmax_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape, rest in (
        ((13, 4), {}),
        ((2, 40000), {}),
        ((7, 5, 3), {"dim": 1}),
        ((2, 5, 64), {"causal": True}),
        ((3, 577), {"scale": 0.7}),
    ):
        result = make(*shape).softmax(int(rest.get("dim", -1)))
        yield {"grad": make(*shape), "result": result} | rest


def _valid_result(generator: torch.Generator, grad: Tensor, result: Tensor, *rest: Any) -> Any:
    """One line of shares serves all."""
    if result.dim() == 0:
        return {"result": 1.0}
    shares = torch.randn(result.shape[rest[0]], generator=generator, device="cpu").softmax(0)
    return {"result": shares.expand(result.movedim(rest[0], -1).shape).movedim(-1, rest[0])}


DECLARATIONS = (
    Declaration(
        "gated_activation_backward",
        "the gradients of `input` and `gate`, from that of `input * activation(gate)`",
        (
            *map(Parameter, ("grad", "input", "gate")),
            Parameter("activation", Kind.TEXT, "silu"),
            output("input_grad"),
            output("gate_grad"),
        ),
        infer=_infer_gated,
        reference=_gated,
        samples=_gated_samples,
        dtypes=(*FLOATS, torch.float64),
        details='The others are `"gelu"` and `"gelu_tanh"`.',
        accuracy=Accuracy.POINTWISE,
        sizes=lambda grad, *_: {"shape": coarse_shape(grad)},
        direct=always(_in_torchs_kernels),
        flops=lambda grad, *_: 10 * grad.numel(),
        differentiates_reference=True,
    ),
    Declaration(
        "softmax_backward",
        "the gradient of any softmax's `input`, from its `result` and the gradient of that",
        (
            *map(Parameter, ("grad", "result")),
            Parameter("dim", Kind.INTEGER, -1),
            Parameter("scale", Kind.NUMBER, 1, trials=(1, -2.5)),
            Parameter("causal", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_softmax,
        reference=lambda grad, result, *rest: (_softmax(widen(grad), widen(result), *rest),),
        samples=_softmax_samples,
        dtypes=(*FLOATS, torch.float64),
        sizes=lambda grad, result, dim, *_: reduction_sizes(result, dim),
        direct=lambda call: _softmax if call["grad"].itemsize > 2 else None,
        flops=lambda grad, *_: 4 * grad.numel(),
        valid_values=_valid_result,
        differentiates_reference=True,
    ),
)
