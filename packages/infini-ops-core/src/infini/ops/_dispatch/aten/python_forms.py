"""The forms that torch's Python functions add to some of ATen's operators. Dynamo traces them.

Each function gives the keywords of ATen's form, with its tensors first as in the C++ InfiniOps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.requirements import require_choice, require_shape
from infini.ops._config import TORCH_SLOT
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare._binding import number_type
from infini.ops.declare._checking import check_output
from infini.ops.declare._declaration import Result

_REDUCTIONS = ("none", "mean", "sum")  # In the order of ATen's codes.
_NONE, _MEAN, _SUM = range(3)


class Respelled(NamedTuple):
    keywords: dict[str, Any]
    finish: Callable[[Tensor], Tensor] | None = None  # Makes the result from ATen's.


def _code(size_average: Any, reduce: Any, reduction: Any) -> int:
    for name, flag in (("size_average", size_average), ("reduce", reduce)):
        if flag is not None and number_type(flag) not in (bool, int):
            raise TypeError(f"`{name}` must be a bool or None")
    if not isinstance(reduction, str):
        raise TypeError("`reduction` must be a string")
    if size_average is None and reduce is None:
        require_choice("reduction", reduction, _REDUCTIONS)
        return _REDUCTIONS.index(reduction)
    if reduce is not None and not reduce:
        return _NONE
    return _MEAN if size_average is None or size_average else _SUM


def _loss(input: Tensor, target: Tensor, code: int, out: Any, **rest: Any) -> Respelled:
    return Respelled({"input": input, "target": target, "reduction": code, "out": out, **rest})


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    check_output("out", out, Result(result.shape, result.dtype, convertible=True))
    if out.device != result.device:
        raise ArgumentValueError(f"`out` is on device {out.device}, not {result.device}")
    return ops.copy(result, out=out, implementation_index=TORCH_SLOT)


def _weighted(losses: Tensor, weight: Tensor) -> Tensor:
    require_shape("weight", weight, *losses.shape)
    return losses * weight


def mse_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    out: Tensor | None = None,
) -> Respelled:
    code = _code(size_average, reduce, reduction)
    if weight is None:
        return _loss(input, target, code, out)

    def finish(losses: Tensor) -> Tensor:
        losses = _weighted(losses, weight)
        if code == _MEAN:  # A ratio of means, since the sums could overflow fp16.
            return _delivered(losses.mean() / weight.mean(dtype=losses.dtype), out)
        return _delivered(losses.sum() if code == _SUM else losses, out)

    return Respelled(_loss(input, target, _NONE, None).keywords, finish)


def _place_of_huber_loss(input: Tensor, code: int, out: Tensor | None) -> Tensor | None:
    """The C++ InfiniOps reads a reduced one from the start of an `out` of the input's shape."""
    if out is None or code == _NONE or out.shape != input.shape or out.numel() == 0:
        return out
    return out[(0,) * out.dim()]


def atens_huber_loss(
    input: Tensor, target: Tensor, reduction: int, delta: float, out: Tensor | None
) -> Respelled:
    place = _place_of_huber_loss(input, reduction, out)
    keywords = _loss(input, target, reduction, place, delta=delta).keywords
    return Respelled(keywords, lambda result: result if out is None else out)


def huber_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    delta: float = 1.0,
    out: Tensor | None = None,
) -> Respelled:
    code = _code(None, None, reduction)
    if weight is None:
        return atens_huber_loss(input, target, code, delta, out)

    def finish(losses: Tensor) -> Tensor:
        losses = _weighted(losses, weight)
        losses = losses if code == _NONE else losses.mean() if code == _MEAN else losses.sum()
        result = _delivered(losses, _place_of_huber_loss(input, code, out))
        return result if out is None else out

    return Respelled(_loss(input, target, _NONE, None, delta=delta).keywords, finish)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    out: Tensor | None = None,
) -> Respelled:
    # ATen squeezes all three, and so would broadcast them along the wrong dimensions.
    require_shape("target", target, *input.shape)
    weight = None if weight is None else weight.expand(target.shape)
    return _loss(input, target, _code(size_average, reduce, reduction), out, weight=weight)


def unweighted_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    out: Tensor | None = None,
) -> Respelled:
    return _loss(input, target, _code(size_average, reduce, reduction), out)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    out: Tensor | None = None,
) -> Respelled:
    return _loss(input, target, _code(size_average, reduce, reduction), out, beta=beta)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    out: Tensor | None = None,
) -> Respelled:
    code, rest = _code(size_average, reduce, reduction), {"ignore_index": ignore_index}
    if input.dim() <= 2:
        return _loss(input, target, code, out, weight=weight, **rest)
    require_shape("target", target, input.shape[0], *input.shape[2:])
    rows = input.movedim(1, -1).flatten(0, -2)
    keywords = _loss(rows, target.flatten(), code, None, weight=weight, **rest).keywords
    shape = target.shape if code == _NONE else ()
    return Respelled(keywords, lambda losses: _delivered(losses.view(shape), out))


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    p: int = 1,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    out: Tensor | None = None,
) -> Respelled:
    code = _code(size_average, reduce, reduction)
    return _loss(input, target, code, out, weight=weight, p=p, margin=margin)


def argsort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    out: Tensor | None = None,
) -> Respelled:
    return Respelled(
        {"input": input, "stable": stable, "dim": dim, "descending": descending, "out": out}
    )


def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Tensor | None = None) -> Respelled:
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if number_type(dims) is int:
        if not 0 <= dims <= min(a.dim(), b.dim()):
            raise ArgumentValueError(f"`dims` must be from 0 to {min(a.dim(), b.dim())}")
        dims = list(range(-dims, 0)), list(range(dims))
    if not isinstance(dims, (list, tuple)) or len(dims) != 2:
        raise ArgumentTypeError("`dims` must be an integer, or two lists of them")
    return Respelled(
        {"input": a, "other": b, "dims_self": dims[0], "dims_other": dims[1], "out": out}
    )


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    sorter: Tensor | None = None,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    out: Tensor | None = None,
) -> Respelled:
    options = {"sorter": sorter, "out_int32": out_int32, "right": right, "side": side, "out": out}
    return Respelled({"sorted_sequence": sorted_sequence, "input": input, **options})


PYTHON_FORMS: dict[str, Callable[..., Respelled]] = {
    "argsort": argsort,
    "binary_cross_entropy": binary_cross_entropy,
    "huber_loss": huber_loss,
    "mse_loss": mse_loss,
    "multi_margin_loss": multi_margin_loss,
    "multilabel_margin_loss": unweighted_loss,
    "nll_loss": nll_loss,
    "searchsorted": searchsorted,
    "smooth_l1_loss": smooth_l1_loss,
    "soft_margin_loss": unweighted_loss,
    "tensordot": tensordot,
}
# What even a call of ATen's form goes through.
ATENS_FORMS: dict[str, Callable[..., Respelled]] = {"huber_loss": atens_huber_loss}
