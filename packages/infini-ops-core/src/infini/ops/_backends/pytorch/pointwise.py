"""Slot 8's routes for everything but the matrix operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops._operators.activation import gated_halves
from infini.ops._operators.arithmetic import compute_wide, division_mode, result_dtype
from infini.ops._operators.dtypes import SIGNED_TWINS, compute_dtype
from infini.ops._operators.movement import fill_into
from infini.ops._operators.norm import normalize
from infini.ops.plugin import Call

Run = Callable[..., Any]

_HAS_FP32_RMS_NORM = torch.__version__ >= "2.9"


def _lacks_kernel(call: Call) -> bool:
    """Torch has no arithmetic on the wide unsigned types."""
    return call._results[0].dtype in SIGNED_TWINS or call["out"].dtype in SIGNED_TWINS


def _scaled(function: Run, call: Call) -> Run | None:
    # Torch's CPU kernels round a number to the tensors' 16 bits, where we promise fp32.
    dtype = call._results[0].dtype
    widens = call._on_cpu and compute_dtype(dtype) != dtype
    if _lacks_kernel(call) or (widens and not isinstance(call["other"], Tensor)):
        return None

    def run(input: Tensor, other: Any, alpha: Any, out: Tensor) -> None:
        if alpha == 1:  # Parsing the keyword costs torch a fifth of a small call.
            function(input, other, out=out)
        elif widens:
            out.copy_(compute_wide(function, input, other, alpha=alpha))
        else:
            function(input, other, alpha=alpha, out=out)

    return run


def _mul(call: Call) -> Run | None:
    mul = torch.mul
    return None if _lacks_kernel(call) else lambda input, other, out: mul(input, other, out=out)


def _div(call: Call) -> Run | None:
    mode = division_mode(*call.arguments)
    dtype = result_dtype(call["input"], call["other"])
    if mode is None:
        return lambda input, other, _, out: torch.div(input, other, out=out)
    if compute_dtype(dtype) != dtype:
        return None  # Torch would round the quotient to 16 bits before the mode applies.
    return lambda input, other, _, out: torch.div(input, other, rounding_mode=mode, out=out)


def _cat(call: Call) -> Run | None:
    if any(tensor.dtype != call["out"].dtype for tensor in call["tensors"]):
        return None
    return lambda tensors, dim, out: torch.cat(tensors, dim, out=out)


def _rms_norm(call: Call) -> Run | None:
    given, shape = call["weight"], tuple(call["input"].shape[-1:])
    if _HAS_FP32_RMS_NORM and (given is None or given.dtype == call["input"].dtype):
        return lambda input, weight, eps, out: out.copy_(torch.rms_norm(input, shape, weight, eps))
    if given is None:
        return None
    return lambda input, weight, eps, out: torch.mul(normalize(input, eps), weight, out=out)


ROUTES: dict[str, Callable[[Call], Run | None]] = {
    "add": functools.partial(_scaled, torch.add),
    "sub": functools.partial(_scaled, torch.sub),
    "mul": _mul,
    "div": _div,
    "cast": lambda call: lambda input, out: out.copy_(input),
    "copy": lambda call: lambda src, non_blocking, out: out.copy_(src, non_blocking),
    "fill": lambda call: lambda input, value, out: fill_into(out, value),
    "cat": _cat,
    "rms_norm": _rms_norm,
    "silu_and_mul": lambda call: lambda input, out: torch.mul(*gated_halves(input), out=out),
}
