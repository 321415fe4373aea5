"""The matrix operators. Each is `alpha * a @ b + beta * c` under other names."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import broadcast_shape, require_broadcast
from infini.ops._catalog.common.shorthand import scale_of
from infini.ops._catalog.matrix import in_torch
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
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
    ShortForm,
    Terms,
    Work,
    output,
)
from infini.ops.declare._dtypes import scaled, widen, widen_factor
from infini.ops.declare._sizes import bucket, stored_bytes

# From each operator's canonical arguments, less its output.
_TERMS: dict[str, Callable[..., Terms]] = {
    "gemm": Terms,
    "matmul": Terms,
    "mm": Terms,
    "bmm": Terms,
    "addmm": lambda input, mat1, mat2, beta, alpha: Terms(mat1, mat2, input, alpha, beta),
    "linear": lambda input, weight, bias: Terms(input, weight, bias, 1, 1, False, weight.dim() > 1),
}


def _infer(terms: Terms, names: tuple[str, ...]) -> tuple[Result]:
    dtype, c = terms.a.dtype, terms.c
    for position, tensor in ((1, terms.b), (2, c)):
        if tensor is not None and tensor.dtype != dtype:
            raise ArgumentTypeError(
                f"`{names[0]}` has dtype {dtype}, but `{names[position]}` has {tensor.dtype}; "
                "cast one"
            )
    if complex in (type(terms.alpha), type(terms.beta)) and not dtype.is_complex:
        raise ArgumentTypeError("`alpha` and `beta` can be complex only for complex tensors")
    a, b = terms.shapes()
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ArgumentValueError(
            f"the inner sizes differ: `{names[0]}` is multiplied as shape {list(a)} and "
            f"`{names[1]}` as shape {list(b)}"
        )
    batch = broadcast_shape(**{names[0]: a[:-2], names[1]: b[:-2]}) if len(b) > 2 else a[:-2]
    shape = batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    if c is not None:
        require_broadcast(names[2], c.shape, shape)
    return (Result(shape, dtype),)


def _reference(terms: Terms) -> tuple[Tensor]:
    (a, b), c, alpha, beta = terms.factors(), terms.c, terms.alpha, terms.beta
    if not (a.is_floating_point() or a.is_complex()):
        alpha, beta = int(alpha), int(beta)
    result = torch.matmul(widen_factor(a), widen_factor(b)).mul_(alpha)
    return (result if c is None or beta == 0 else result.add_(widen(c), alpha=beta),)


def _product(a: Tensor, b: Tensor) -> Tensor:
    leaks = in_torch.has_leaking_tail(a, a.shape[-1])
    return torch.matmul(*in_torch.padded(a, b)) if leaks else a @ b


def _as_matrices(grad: Tensor, terms: Terms) -> Tensor:
    """Puts back the dimensions that a vector factor took from the product."""
    grad = grad.unsqueeze(-1) if terms.b.dim() == 1 else grad
    return grad.unsqueeze(-2) if terms.a.dim() == 1 else grad


def _a_gradient(grad: Tensor, terms: Terms) -> Tensor:
    b = terms.b.unsqueeze(-1) if terms.b.dim() == 1 else terms.b
    result = _product(_as_matrices(grad, terms), b.conj() if terms.trans_b else b.mH)
    return scaled(result.mT if terms.trans_a else result, terms.alpha)


def _b_gradient(grad: Tensor, terms: Terms) -> Tensor:
    a = terms.a.unsqueeze(0) if terms.a.dim() == 1 else terms.a
    a, grad = a.mT if terms.trans_a else a, _as_matrices(grad, terms)
    if terms.b.dim() <= 2:  # One product, in place of one for each of a batch and their sum.
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)
    result = _product(grad.mT, a.conj()) if terms.trans_b else _product(a.mH, grad)
    return scaled(result.squeeze(-1) if terms.b.dim() == 1 else result, terms.alpha)


def _sizes(terms: Terms, out: Tensor, has_weight: bool) -> dict[str, object]:
    a, b = terms.shapes()
    n, k = b[-1] if len(b) > 1 else 1, a[-1]
    if len(b) > 2:
        batch = math.prod(out.shape[: -2 if len(a) > 1 else -1])
        m = a[-2] if len(a) > 1 else 1
        return {"batch": bucket(batch), "m": bucket(m), "n": bucket(n), "k": bucket(k)}
    # An odd size in a plain product is more likely a growing sequence than a weight's.
    return {
        "m": bucket(math.prod(a[:-1])),
        "n": n if has_weight or n % 64 == 0 else f"~{bucket(n)}",
        "k": k if has_weight or k % 64 == 0 else f"~{bucket(k)}",
    }


def _work(call: Call) -> Work:
    """With `beta=0`, `c` is not read."""
    terms, out = _TERMS[call.operator](*call.arguments[:-1]), call.arguments[-1]
    moved = stored_bytes(terms.a, terms.b, out, terms.c if terms.beta != 0 else None)
    return Work(call.declaration.flops(*call.arguments), moved)


def _cases(name: str, device: torch.device) -> list[Case]:
    dtype, _, _, square = scale_of(device)
    shapes = {
        "linear": ((1, square[0]), square, square[:1]),
        "mm": (square, square),
        "bmm": ((8, 128, 64), (8, 64, 128)),
    }
    return [Case(name, dtype, shapes[name])] if name in shapes else []


def _declare(
    name: str,
    summary: str,
    parameters: tuple[Parameter, ...],
    names: tuple[str, ...],
    ranks: tuple[int, float],
    samples: Callable[[Make], Iterator[dict[str, Any]]],
    short_forms: tuple[ShortForm, ...] = (),
) -> Declaration:
    """`names` are those of `a`, `b` and `c`; `ranks` bound the first two's dimensions."""
    positions = [[parameter.name for parameter in parameters].index(n) for n in names[:2]]

    least, most = ranks
    wanted = f"{least}" if least == most else f"at least {least}"

    def terms_of(arguments: tuple[Any, ...]) -> Terms:
        return _TERMS[name](*arguments[:-1])

    def infer(*arguments: Any) -> tuple[Result]:
        for position in positions:
            if not least <= arguments[position].dim() <= most:
                raise ArgumentValueError(
                    f"`{parameters[position].name}` must have {wanted} dimensions, but has "
                    f"shape {list(arguments[position].shape)}"
                )
        terms = terms_of(arguments)
        if name == "bmm" and terms.a.shape[0] != terms.b.shape[0]:
            raise ArgumentValueError(
                "`input` and `mat2` have different batch sizes; use `matmul` to broadcast"
            )
        return _infer(terms, names)

    def gradient(formula: Callable[[Tensor, Terms], Tensor], *reads: str) -> Gradient:
        return Gradient(lambda grad, *arguments: formula(grad, terms_of(arguments)), reads)

    gradients = (
        gradient(_a_gradient, names[1]),
        gradient(_b_gradient, names[0]),
        gradient(lambda grad, terms: scaled(grad, terms.beta)),
    )
    return Declaration(
        name,
        summary,
        parameters,
        infer=infer,
        reference=lambda *arguments: _reference(terms_of(arguments)),
        sizes=lambda *arguments: _sizes(terms_of(arguments), arguments[-1], name == "linear"),
        flops=lambda *arguments: 2 * arguments[-1].numel() * terms_of(arguments).shapes()[0][-1],
        accuracy=Accuracy.PRODUCT,
        samples=samples,
        short_forms=short_forms,
        direct=in_torch.direct,
        as_product=_TERMS[name],
        work=_work,
        eager=in_torch.eager,
        cases=functools.partial(_cases, name),
        gradients=dict(zip(names, gradients, strict=False)),
        autocast=Autocast(lowers=True),
    )


def _with_layer_shortcuts(linear: Declaration) -> Declaration:
    """A model's layers get a new shape with each prompt, and need none of the general rules."""

    def infer(input: Tensor, weight: Tensor, bias: Tensor | None, out: Any) -> tuple[Result, ...]:
        shape, weights, dtype = tuple(input.shape), tuple(weight.shape), input.dtype
        fits = len(weights) == 2 and shape[-1:] == weights[1:] and weight.dtype is dtype
        if fits and (bias is None or (bias.dtype is dtype and tuple(bias.shape) == weights[:1])):
            return (Result(shape[:-1] + weights[:1], dtype),)
        return linear.infer(input, weight, bias, out)

    def sizes(input: Tensor, weight: Tensor, *rest: Any) -> Mapping[str, object]:
        if weight.dim() != 2:
            return linear.sizes(input, weight, *rest)
        n, k = weight.shape
        return {"m": bucket(math.prod(input.shape[:-1])), "n": n, "k": k}

    return dataclasses.replace(linear, infer=infer, sizes=sizes)


def _gemm_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"a": make(13, 7), "b": make(7, 5)}
    yield {"a": make(64, 40), "b": make(72, 64), "trans_a": True, "trans_b": 1, "alpha": 0.5}
    beta = -0.5 if make().is_signed() else 2
    yield {"a": make(40, 64), "b": make(64, 72), "c": make(40, 72), "alpha": 2, "beta": beta}
    yield {"a": make(5, 64), "b": make(72, 64), "c": make(72), "trans_b": True, "beta": 2}
    yield {"a": make(40, 64), "b": make(64, 72), "c": make(72)}
    yield {"a": make(3, 8, 16), "b": make(3, 16, 24), "c": make(8, 1), "beta": 2}
    yield {"a": make(5, 0), "b": make(0, 8), "c": make(5, 8), "beta": 3}


def _matmul_samples(make: Make) -> Iterator[dict[str, Any]]:
    for a, b in (
        ((9,), (9,)),
        ((16,), (3, 16, 8)),
        ((3, 5, 16), (16,)),
        ((2, 3, 8, 16), (16, 24)),
        ((8, 16), (3, 16, 24)),
        ((2, 1, 5, 7), (3, 7, 4)),
    ):
        yield {"input": make(*a), "other": make(*b)}


def _mm_samples(*batch: int) -> Callable[[Make], Iterator[dict[str, Any]]]:
    def samples(make: Make) -> Iterator[dict[str, Any]]:
        for m, n, k in ((13, 5, 7), (1, 64, 128), (40, 1, 16), (8, 8, 1), (72, 40, 264), (3, 4, 0)):
            yield {"input": make(*batch, m, k), "mat2": make(*batch, k, n)}

    return samples


def _addmm_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"input": make(5, 72), "mat1": make(5, 64), "mat2": make(64, 72), "beta": 0.5}
    sign = -1 if make().is_signed() else 1  # Torch refuses a negative scale of unsigned integers.
    for shape in ((40, 72), (72,), (40, 1), ()):
        for scales in ({}, {"beta": 0.5, "alpha": 2 * sign}):
            yield {"input": make(*shape), "mat1": make(40, 64), "mat2": make(64, 72), **scales}


def _linear_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((64,), (1, 64), (3, 11, 64)):
        yield {"input": make(*shape), "weight": make(72, 64)}
        yield {"input": make(*shape), "weight": make(72, 64), "bias": make(72)}
    yield {"input": make(13, 7), "weight": make(5, 7), "bias": make(5)}
    yield {"input": make(13, 7), "weight": make(1, 7), "bias": make(1)}
    yield {"input": make(3, 8, 16), "weight": make(3, 24, 16), "bias": make(24)}
    yield {"input": make(4, 0), "weight": make(8, 0), "bias": make(8)}


def _scale(name: str, none_is_default: bool = False) -> Parameter:
    trials = (1, 2.5, 0) if name == "beta" else (1, 3.5)
    return Parameter(name, Kind.NUMBER, 1, none_is_default, trials=trials)


_TRANSPOSES = ("trans_a", "trans_b")
_INPUT = Parameter("input")

DECLARATIONS = (
    _declare(
        "gemm",
        "`alpha * a @ b + beta * c`, also batched; `None` means the default, the flags may be "
        "integers, and with `beta=0`, `c` is not read",
        (
            Parameter("a"),
            Parameter("b", is_weight=True),
            Parameter("c", default=None, in_place=True),
            _scale("alpha", none_is_default=True),
            _scale("beta", none_is_default=True),
            *(Parameter(name, Kind.FLAG, False, none_is_default=True) for name in _TRANSPOSES),
            output("y"),
        ),
        ("a", "b", "c"),
        (2, math.inf),
        _gemm_samples,
        (
            ShortForm(("a", "b", "y")),
            ShortForm(("a", "b", "alpha", "beta", *_TRANSPOSES, "y"), aliases={"c": "y"}),
        ),
    ),
    _declare(
        "matmul",
        "`input @ other`",
        (_INPUT, Parameter("other", is_weight=True), output()),
        ("input", "other"),
        (1, math.inf),
        _matmul_samples,
        (
            ShortForm(
                ("input", "other", "out", *_TRANSPOSES),
                transposes={"input": ("trans_a", True), "other": ("trans_b", True)},
            ),
        ),
    ),
    _declare(
        "mm",
        "`input @ mat2` for matrices",
        (_INPUT, Parameter("mat2", is_weight=True), output()),
        ("input", "mat2"),
        (2, 2),
        _mm_samples(),
    ),
    _declare(
        "bmm",
        "`input @ mat2` for equal batches of matrices",
        (_INPUT, Parameter("mat2"), output()),
        ("input", "mat2"),
        (3, 3),
        _mm_samples(3),
    ),
    _declare(
        "addmm",
        "`beta * input + alpha * mat1 @ mat2`; with `beta=0`, `input` is not read",
        (
            Parameter("input", in_place=True),
            Parameter("mat1"),
            Parameter("mat2", is_weight=True),
            _scale("beta"),
            _scale("alpha"),
            output(),
        ),
        ("mat1", "mat2", "input"),
        (2, 2),
        _addmm_samples,
    ),
    _with_layer_shortcuts(
        _declare(
            "linear",
            "`input @ weight.mT + bias`, for a `weight` of `[N, K]` or a batch of such",
            (
                _INPUT,
                Parameter("weight", is_weight=True),
                Parameter("bias", default=None),
                output(),
            ),
            ("input", "weight", "bias"),
            (1, math.inf),
            _linear_samples,
            (
                ShortForm(
                    ("input", "weight", "bias", *_TRANSPOSES, "out"),
                    transposes={"input": ("trans_a", True), "weight": ("trans_b", False)},
                ),
            ),
        )
    ),
)
