"""Activations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from infini.ops._errors import ArgumentValueError
from infini.ops._operators.checking import require_rows
from infini.ops._operators.declaration import Accuracy, Declaration, Make, Parameter, Result, output
from infini.ops._operators.dtypes import widen
from infini.ops._operators.sizes import row_sizes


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


DECLARATIONS = (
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
    ),
)
