"""Activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

import infini.ops as ops
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_floating,
    require_one_float_dtype,
    require_ordered,
    require_rows,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always, scale_of, shared_gradients
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Autocast,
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
from infini.ops.declare._dtypes import is_integral, widen
from infini.ops.declare._sizes import coarse_shape, row_sizes

_SHAPES = ((), (1,), (13, 4), (3, 577), (2, 70, 72))
_INPUT = Parameter("input", in_place=True)


def _infer_silu(input: Tensor, *_: Any) -> tuple[Result]:
    require_floating("input", input)
    return (Result(input.shape, input.dtype, input),)


def _infer_relu(input: Tensor, out: Any) -> tuple[Result]:
    require_ordered("input", input)
    return (Result(input.shape, input.dtype, input),)


def _infer_sigmoid(input: Tensor, out: Any) -> tuple[Result]:
    dtype = torch.get_default_dtype() if is_integral(input.dtype) else input.dtype
    return (Result(input.shape, dtype, input, convertible=True),)


def _infer_gelu(input: Tensor, approximate: str, out: Any) -> tuple[Result]:
    require_choice("approximate", approximate, ("none", "tanh"))
    return _infer_silu(input)


def _infer_swiglu(input: Tensor, gate: Tensor, out: Any) -> tuple[Result]:
    require_one_float_dtype(input=input, gate=gate)
    require_shape("gate", gate, *input.shape)
    return _infer_silu(input)


def _relu_gradient(grad: Tensor, input: Any, out: Tensor) -> Any:
    return torch.ops.aten.threshold_backward(grad, out, 0)


def _sigmoid_gradient(grad: Tensor, input: Any, out: Tensor) -> Any:
    return torch.ops.aten.sigmoid_backward(grad, out)


def _silu_gradient(grad: Tensor, input: Tensor, *_: Any) -> Any:
    if not torch.is_grad_enabled():  # Torch's kernel has no gradient of its own.
        return torch.ops.aten.silu_backward(grad, input)
    gate = widen(input).sigmoid()
    return grad * gate * (1 + input * (1 - gate))


def _gelu_gradient(grad: Tensor, input: Tensor, approximate: str, out: Any) -> Any:
    return torch.ops.aten.gelu_backward(grad, input, approximate=approximate)


def _gradient_of_halves(grad: Tensor, input: Tensor, activation: str) -> Tensor:
    gate, value = input.tensor_split(2, -1)
    if torch.is_grad_enabled() or type(input) is not Tensor:  # Tracers would copy to the views.
        return torch.cat(ops.gated_activation_backward(grad, value, gate, activation)[::-1], -1)
    both = input.new_empty(input.shape)
    ops.gated_activation_backward(grad, value, gate, activation, *both.tensor_split(2, -1)[::-1])
    return both


def _silu_and_mul_gradient(grad: Tensor, input: Tensor, out: Any) -> Tensor:
    return _gradient_of_halves(grad, input, "silu")


def _gelu_and_mul_gradient(grad: Tensor, input: Tensor, approximate: str, out: Any) -> Tensor:
    return _gradient_of_halves(grad, input, "gelu_tanh" if approximate == "tanh" else "gelu")


def _swiglu_gradients(grad: Tensor, input: Tensor, gate: Tensor, out: Any) -> Any:
    return ops.gated_activation_backward(grad, input, gate)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    return ({"input": 3 * make(*shape)} for shape in _SHAPES)


def _gelu_samples(make: Make) -> Iterator[dict[str, Any]]:
    """Far below zero torch's own result is rounding error, so a lone element is kept above it."""
    for approximate in ("none", "tanh"):
        for input in (sample["input"] for sample in _samples(make)):
            yield {
                "input": input.abs() if input.numel() == 1 else input,
                "approximate": approximate,
            }


def _elementwise(
    name: str,
    summary: str,
    infer: Callable[..., tuple[Result]],
    formula: Callable[..., Tensor],
    eager: Run,
    gradients: dict[str, Gradient],
    *others: Parameter,
    samples: Callable[[Make], Iterator[dict[str, Any]]] = _samples,
) -> Declaration:
    return Declaration(
        name,
        summary,
        (_INPUT, *others, output()),
        infer=infer,
        reference=lambda input, *rest: (formula(widen(input), *rest[:-1]),),
        sizes=lambda input, *_: {"shape": coarse_shape(input)},
        flops=lambda input, *_: 5 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=samples,
        eager=always(eager),
        gradients=gradients,
        autocast=Autocast(promotes=tuple(gradients)) if len(gradients) > 1 else None,
    )


def _infer_silu_and_mul(input: Tensor, out: Tensor | None) -> tuple[Result]:
    require_rows("input", input)
    if input.shape[-1] % 2:
        raise ArgumentValueError(
            f"the last dimension of `input` must be even, but its shape is {list(input.shape)}"
        )
    return (Result((*input.shape[:-1], input.shape[-1] // 2), input.dtype),)


def gated_halves(input: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of `silu_and_mul`."""
    half = input.shape[-1] // 2
    return silu(widen(input[..., :half])), input[..., half:]


def _silu_and_mul_reference(input: Tensor, out: Tensor) -> tuple[Tensor]:
    gate, value = gated_halves(input)
    return (gate.mul_(value),)


def _silu_and_mul_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((2,), (13, 8), (3, 1154), (2, 70, 272)):
        yield {"input": make(*shape)}


def _infer_gelu_and_mul(input: Tensor, approximate: str, out: Any) -> tuple[Result]:
    require_choice("approximate", approximate, ("none", "tanh"))
    return _infer_silu_and_mul(input, out)


def _gelu_and_mul(input: Tensor, approximate: str, out: Tensor | None = None) -> Tensor:
    gate, value = input.tensor_split(2, -1)
    return torch.mul(gelu(gate, approximate=approximate), value, out=out)


def _gelu_and_mul_samples(make: Make) -> Iterator[dict[str, Any]]:
    for approximate in ("none", "tanh"):
        for shape in ((13, 8), (16,), (3, 1154), (2, 70, 272)):
            yield {"input": make(*shape), "approximate": approximate}


def _eager_silu_and_mul(input: Tensor, out: Tensor) -> Tensor:
    gate, value = input.chunk(2, -1)
    return torch.mul(silu(gate), value, out=out)


DECLARATIONS = (
    _elementwise(
        "relu",
        "`max(input, 0)`",
        _infer_relu,
        torch.relu,
        lambda input, out: torch.relu(input),
        {"input": Gradient(_relu_gradient, ("out",))},
    ),
    _elementwise(
        "sigmoid",
        "`1 / (1 + exp(-input))`",
        _infer_sigmoid,
        torch.sigmoid,
        lambda input, out: torch.sigmoid(input, out=out),
        {"input": Gradient(_sigmoid_gradient, ("out",))},
    ),
    _elementwise(
        "silu",
        "`input * sigmoid(input)`",
        _infer_silu,
        silu,
        lambda input, out: silu(input),
        {"input": Gradient(_silu_gradient, ("input",))},
    ),
    _elementwise(
        "gelu",
        "the Gaussian error linear unit, or with `approximate='tanh'` that approximation",
        _infer_gelu,
        lambda input, approximate: gelu(input, approximate=approximate),
        lambda input, approximate, out: gelu(input, approximate=approximate),
        {"input": Gradient(_gelu_gradient, ("input",))},
        Parameter("approximate", Kind.TEXT, "none"),
        samples=_gelu_samples,
    ),
    _elementwise(
        "swiglu",
        "`input * silu(gate)`, of one shape",
        _infer_swiglu,
        lambda input, gate: silu(widen(gate)).mul_(input),
        lambda input, gate, out: torch.mul(input, silu(gate), out=out),
        shared_gradients(_swiglu_gradients, ("input", "gate"), "input", "gate"),
        Parameter("gate", in_place=True),
        samples=lambda make: ({"input": make(*s), "gate": make(*s)} for s in _SHAPES),
    ),
    Declaration(
        "silu_and_mul",
        "`silu(first half) * second half` of the last dimension",
        (Parameter("input"), output()),
        infer=_infer_silu_and_mul,
        reference=_silu_and_mul_reference,
        sizes=row_sizes,
        flops=lambda input, out: 5 * out.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_silu_and_mul_samples,
        direct=always(lambda input, out: torch.mul(*gated_halves(input), out=out)),
        eager=always(_eager_silu_and_mul),
        cases=lambda d: [Case("silu_and_mul", scale_of(d).dtype, (scale_of(d).block,))],
        gradients={"input": Gradient(_silu_and_mul_gradient, ("input",))},
    ),
    Declaration(
        "gelu_and_mul",
        "`gelu(first half, approximate) * second half` of the last dimension",
        (Parameter("input"), Parameter("approximate", Kind.TEXT, "none"), output()),
        infer=_infer_gelu_and_mul,
        reference=lambda input, approximate, out: (_gelu_and_mul(widen(input), approximate),),
        samples=_gelu_and_mul_samples,
        short_forms=(ShortForm(("input", "out")),),
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
        flops=lambda input, approximate, out: 10 * out.numel(),
        eager=always(_gelu_and_mul),
        cases=lambda d: [Case("gelu_and_mul", scale_of(d).dtype, (scale_of(d).block,))],
        gradients={"input": Gradient(_gelu_and_mul_gradient, ("input",))},
    ),
)
