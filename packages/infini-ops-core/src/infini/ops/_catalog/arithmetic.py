"""`add`, `sub`, `mul` and `div`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import broadcast_shape
from infini.ops._catalog.common.shorthand import PASSED_ON, always, scale_of
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Case,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Residence,
    Result,
    Run,
    ShortForm,
    output,
)
from infini.ops.declare._binding import number_type
from infini.ops.declare._dtypes import (
    FP8,
    SIGNED_TWINS,
    as_signed,
    compute_dtype,
    conjugate,
    is_integral,
    scaled,
)
from infini.ops.declare._sizes import coarse_shape


def _result_dtype(input: Tensor, other: Any) -> torch.dtype:
    """Depends on a number's type, never on its value, as plans do."""
    if isinstance(other, Tensor) and other.dtype is input.dtype:
        return input.dtype
    builtin = number_type(other)
    try:
        return torch.result_type(input, other if builtin is None else builtin(1))
    except RuntimeError as error:
        raise ArgumentTypeError(f"`input` and `other` have no common dtype: {error}") from None


def _infer(input: Tensor, other: Any, *_: object) -> tuple[Result]:
    other_shape = other.shape if isinstance(other, Tensor) else ()
    shape = broadcast_shape(input=input.shape, other=other_shape)
    return (Result(shape, _result_dtype(input, other), input, convertible=True),)


def _infer_add(input: Tensor, other: Any, alpha: Any, out: Tensor | None) -> tuple[Result]:
    (result,) = _infer(input, other)
    kind = number_type(alpha)
    if (
        (kind is bool and result.dtype is not torch.bool)
        or (kind is float and is_integral(result.dtype))
        or (kind is complex and not result.dtype.is_complex)
    ):
        raise ArgumentTypeError(
            f"`alpha` cannot be a {type(alpha).__name__} when the result has dtype {result.dtype}"
        )
    return (result,)


def _infer_sub(input: Tensor, other: Any, alpha: Any, out: Tensor | None) -> tuple[Result]:
    if torch.bool in (input.dtype, getattr(other, "dtype", None)) or isinstance(other, bool):
        raise ArgumentTypeError("`input` and `other` cannot be booleans; use `torch.logical_xor`")
    return _infer_add(input, other, alpha, out)


def _division_mode(input: Tensor, other: Any, mode: str | None, out: Tensor | None) -> str | None:
    """Integers with an integer `out` and no mode truncate."""
    integers = (
        out is not None and is_integral(out.dtype) and is_integral(_result_dtype(input, other))
    )
    return "trunc" if mode is None and integers else mode


def _infer_div(input: Tensor, other: Any, mode: str | None, out: Tensor | None) -> tuple[Result]:
    if mode not in (None, "trunc", "floor"):
        raise ArgumentValueError(f"`rounding_mode` must be None, 'trunc' or 'floor', not {mode!r}")
    (result,) = _infer(input, other)
    if is_integral(result.dtype) and _division_mode(input, other, mode, out) is None:
        return (result._replace(dtype=torch.get_default_dtype()),)
    return (result,)


def _compute_wide(
    function: Callable[..., Tensor], input: Tensor, other: Any, **alpha: Any
) -> Tensor:
    dtype = _result_dtype(input, other)
    if dtype in SIGNED_TWINS:
        signed = {name: as_signed(value, dtype) for name, value in alpha.items()}
        return function(as_signed(input, dtype), as_signed(other, dtype), **signed).view(dtype)
    wide = compute_dtype(dtype)
    return function(input.to(wide), other.to(wide) if isinstance(other, Tensor) else other, **alpha)


def _scaled_reference(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor]]:
    return lambda input, other, alpha, out: (_compute_wide(function, input, other, alpha=alpha),)


def _div_reference(input: Tensor, other: Any, mode: str | None, out: Tensor) -> tuple[Tensor]:
    divide = functools.partial(torch.div, rounding_mode=_division_mode(input, other, mode, out))
    if _result_dtype(input, other) in SIGNED_TWINS:
        return (divide(input, other),)
    return (_compute_wide(divide, input, other),)


def _sum_gradients(sign: int) -> tuple[Gradient, Gradient]:
    return (
        PASSED_ON,
        Gradient(lambda grad, input, other, alpha, out: scaled(grad, sign * alpha)),
    )


_MUL_GRADIENTS = (
    Gradient(lambda grad, input, other, out: scaled(grad, other), ("other",)),
    Gradient(lambda grad, input, other, out: scaled(grad, input), ("input",)),
)


def _dividend_gradient(grad: Tensor, input: Any, other: Any, mode: str | None, _: Any) -> Tensor:
    return torch.zeros_like(grad) if mode else grad / conjugate(other)


def _divisor_gradient(grad: Tensor, input: Tensor, other: Tensor, mode: str | None, _: Any) -> Any:
    return torch.zeros_like(grad) if mode else -scaled(grad, input / other / other)


def _sizes(input: Tensor, other: Any, *rest: Any) -> dict[str, str]:
    shape, sizes = rest[-1].shape, {"shape": coarse_shape(rest[-1])}
    if input.shape != shape:
        sizes["input_shape"] = coarse_shape(input)
    if isinstance(other, Tensor) and other.shape != shape:
        sizes["other_shape"] = coarse_shape(other)
    return sizes


def _samples(*options: dict[str, Any]) -> Callable[[Make], Iterator[dict[str, Any]]]:
    def samples(make: Make) -> Iterator[dict[str, Any]]:
        # Torch refuses to scale unsigned integers by a negative number.
        for option in ({}, *(o for o in options if "alpha" not in o or make().is_signed())):
            yield {"input": make(13, 4), "other": make(13, 4), **option}
            yield {"input": make(3, 70, 136), "other": make(3, 70, 136), **option}
            yield {"input": make(33, 64), "other": make(64), **option}
            yield {"input": make(5, 1, 24), "other": make(7, 1), **option}
            yield {"input": make(2053), "other": 1.5, **option}
            yield {"input": make(), "other": make(), **option}
        for dtype in FP8 if make().is_floating_point() else ():
            yield {"input": make(9, 64), "other": make(9, 64), "out": make(9, 64, dtype=dtype)}

    return samples


def _lacks_kernel(call: Call) -> bool:
    """Torch has no arithmetic on the wide unsigned types, or on fp8."""
    dtypes = call.results[0].dtype, call["out"].dtype
    return any(dtype in SIGNED_TWINS or dtype in FP8 for dtype in dtypes)


def _direct_scaled(function: Run, call: Call) -> Run | None:
    # Torch's CPU kernels round a number to the tensors' 16 bits, where we promise fp32.
    dtype = call.results[0].dtype
    widens = call._on_cpu and compute_dtype(dtype) != dtype
    if _lacks_kernel(call) or (widens and not isinstance(call["other"], Tensor)):
        return None

    def run(input: Tensor, other: Any, alpha: Any, out: Tensor) -> None:
        if alpha == 1:  # Parsing the keyword costs torch a fifth of a small call.
            function(input, other, out=out)
        elif widens:
            out.copy_(_compute_wide(function, input, other, alpha=alpha))
        else:
            function(input, other, alpha=alpha, out=out)

    return run


def _direct_mul(call: Call) -> Run | None:
    mul = torch.mul
    return None if _lacks_kernel(call) else lambda input, other, out: mul(input, other, out=out)


def _direct_div(call: Call) -> Run | None:
    mode = _division_mode(*call.arguments)
    dtype = _result_dtype(call["input"], call["other"])
    if call["out"].dtype in FP8:
        return None
    if mode is None:
        return lambda input, other, _, out: torch.div(input, other, out=out)
    if compute_dtype(dtype) != dtype:
        return None  # Torch would round the quotient to 16 bits before the mode applies.
    return lambda input, other, _, out: torch.div(input, other, rounding_mode=mode, out=out)


def _eager_scaled(function: Run, call: Call) -> Run:
    if call["alpha"] == 1:
        return lambda input, other, alpha, out: function(input, other, out=out)
    return lambda input, other, alpha, out: function(input, other, alpha=alpha, out=out)


def _cases(name: str, device: torch.device) -> Iterator[Case]:
    dtype, row, block, _ = scale_of(device)
    for shapes in [(row, row), (block, block), (block, row)] if name == "add" else [(block, block)]:
        yield Case(name, dtype, shapes)


def _declare(
    name: str,
    summary: str,
    infer: Callable[..., tuple[Result]],
    reference: Callable[..., tuple[Tensor]],
    gradients: tuple[Gradient, Gradient],
    attributes: tuple[Parameter, ...] = (),
    options: tuple[dict[str, Any], ...] = (),
    **fields: Any,
) -> Declaration:
    operand: dict[str, Any] = {"in_place": True, "residence": Residence.HOST_IF_SCALAR}
    return Declaration(
        name,
        summary,
        (
            Parameter("input", **operand),
            Parameter("other", Kind.OPERAND, trials=(2.5, 7), **operand),
            *attributes,
            output(),
        ),
        infer=infer,
        reference=reference,
        sizes=_sizes,
        flops=lambda *arguments: arguments[-1].numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_samples(*options),
        short_forms=(ShortForm(("input", "other", "out")),) if attributes else (),
        gradients=dict(zip(("input", "other"), gradients, strict=True)),
        cases=functools.partial(_cases, name),
        **fields,
    )


_ALPHA = (Parameter("alpha", Kind.NUMBER, 1, trials=(1, 2.5)),)
_SCALED = ({"alpha": -0.5},)

DECLARATIONS = (
    _declare(
        "add",
        "`input + alpha * other`",
        _infer_add,
        _scaled_reference(torch.add),
        _sum_gradients(1),
        _ALPHA,
        _SCALED,
        details="It broadcasts, and `other` may be a number, as in the next three.",
        direct=functools.partial(_direct_scaled, torch.add),
        eager=functools.partial(_eager_scaled, torch.add),
    ),
    _declare(
        "sub",
        "`input - alpha * other`",
        _infer_sub,
        _scaled_reference(torch.sub),
        _sum_gradients(-1),
        _ALPHA,
        _SCALED,
        direct=functools.partial(_direct_scaled, torch.sub),
        eager=functools.partial(_eager_scaled, torch.sub),
    ),
    _declare(
        "mul",
        "`input * other`",
        _infer,
        lambda input, other, out: (_compute_wide(torch.mul, input, other),),
        _MUL_GRADIENTS,
        direct=_direct_mul,
        eager=always(lambda input, other, out: torch.mul(input, other, out=out)),
    ),
    _declare(
        "div",
        "`input / other`; integers with an integer `out` and no mode truncate",
        _infer_div,
        _div_reference,
        (Gradient(_dividend_gradient, ("other",)), Gradient(_divisor_gradient, ("input", "other"))),
        (Parameter("rounding_mode", Kind.TEXT, None),),
        ({"rounding_mode": "trunc"}, {"rounding_mode": "floor"}),
        direct=_direct_div,
        eager=always(lambda a, b, mode, out: torch.div(a, b, rounding_mode=mode, out=out)),
    ),
)
