"""Activations to FP8, with a scale for the tensor, each token or each group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops._catalog.common.requirements import require_dtype, require_rows, require_shape
from infini.ops._catalog.kv_cache import quantized
from infini.ops._catalog.quantized.formats import E4M3
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Values,
    output,
)
from infini.ops.declare._dtypes import FLOATS
from infini.ops.declare._sizes import row_sizes

_LARGEST, _EPS = 448, 1e-10
_LEAST_EPS, _MOST_EPS = 1e-30, 1e30  # Between these, a scale and its inverse are normal.
_SLACK = 2**-20  # For a division that is a few units off in its last place.
_GATED_SLACK = 2**-16  # An exponential is off by more, as its argument grows.


def _scales_of(groups: Tensor, eps: float) -> Tensor:
    """Of the last dimension. Padding may hold anything, so only finite values count."""
    sizes = groups.abs().nan_to_num(0, 0)
    peaks = (sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)).float().clamp(min=eps)
    return peaks / peaks.new_full((), _LARGEST)  # A number would be inverted first.


def _codes_of(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale serves an equal run of the values."""
    if values.numel() == 0:
        return values.to(E4M3)
    runs = values.reshape(scales.numel(), -1)
    return quantized(runs, scales.reshape(-1, 1), E4M3).view(E4M3).reshape(values.shape)


def _gated(x: Tensor, gate: Tensor | None) -> Tensor:
    return x if gate is None else x.float() * functional.silu(gate.float())


def _gate_of(call: Call) -> Any:
    return call["gate"] if "gate" in call.declaration.positions else None


def _slack_of(call: Call) -> float:
    return _SLACK if _gate_of(call) is None else _GATED_SLACK


def _judge_codes(call: Call, actual: Tensor, _: Tensor) -> str | None:
    """Each must be the nearest, under the scale that came with it."""
    values, scales = _gated(call.arguments[0], _gate_of(call)), call.arguments[-1]
    one, other = (_codes_of(values, scales * (1 + s * _slack_of(call))).float() for s in (1, -1))
    got = actual.float()
    wrong = int((~((got == one) | (got == other) | (got.isnan() & values.isnan()))).sum())
    return f"{wrong} of {got.numel()} codes are not the nearest" if wrong else None


def _judge_scales(call: Call, actual: Tensor, expected: Tensor) -> str | None:
    """Unlike a tolerance, it holds a small scale as tightly as a large one."""
    wrong = int((~actual.isclose(expected, _slack_of(call), 0, equal_nan=True)).sum())
    return f"{wrong} of {actual.numel()} scales differ from the reference" if wrong else None


def _require_input(name: str, tensor: Tensor) -> None:
    require_rows(name, tensor)
    require_dtype(name, tensor, *FLOATS)


def _infer_scaled(input: Tensor, scale: Any, by_token: bool, *_: Any) -> tuple[Result, Result]:
    _require_input("input", input)
    if scale is not None:
        require_dtype("scale", scale, torch.float32)
        if scale.numel() != 1:
            raise ArgumentValueError(f"`scale` must hold one value, not {list(scale.shape)}")
    shape = (*input.shape[:-1], 1) if by_token and scale is None else (1,)
    return Result(input.shape, E4M3), Result(shape, torch.float32)


def _scaled(input: Tensor, scale: Any, by_token: bool, *_: Any) -> tuple[Tensor, Tensor]:
    if scale is None:
        scales = _scales_of(input if by_token else input.flatten(), _EPS)[..., None]
    else:
        scales = scale.reshape(1)
    return _codes_of(input, scales), scales


def _scaled_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"input": make(5, 264), "use_per_token_if_dynamic": True}
    yield {"input": make(2, 9, 72)}
    yield {"input": make(3, 7), "scale": make(1).float().abs() / 256}  # Some saturate.


def _infer_grouped(
    x: Tensor, group_size: int, eps: float, use_ue8m0: bool, gate: Any, *_: Any
) -> tuple[Result, Result]:
    _require_input("x", x)
    if gate is not None:
        require_dtype("gate", gate, x.dtype)
        require_shape("gate", gate, *x.shape)
    if group_size < 1 or x.shape[-1] % group_size:
        raise ArgumentValueError(
            f"`group_size` must divide {x.shape[-1]}, as {group_size} does not"
        )
    if not _LEAST_EPS <= eps <= _MOST_EPS:
        raise ArgumentValueError(f"`eps` must be from {_LEAST_EPS} to {_MOST_EPS}, not {eps}")
    return Result(x.shape, E4M3), Result((*x.shape[:-1], x.shape[-1] // group_size), torch.float32)


def _grouped(
    x: Tensor, size: int, eps: float, use_ue8m0: bool, gate: Any, *_: Any
) -> tuple[Tensor, Tensor]:
    x = _gated(x, gate)
    scales = _scales_of(x.unflatten(-1, (x.shape[-1] // size, size)), eps)
    if use_ue8m0:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return _codes_of(x, scales), scales


def _grouped_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"x": make(5, 384), "group_size": 128}
    yield {"x": make(2, 3, 64), "group_size": 32, "use_ue8m0": True}
    yield {"x": make(4, 21), "group_size": 7, "eps": 2.0}
    yield {"x": make(3, 256), "group_size": 128, "gate": make(3, 256)}


_OUTPUTS = (output(judge=_judge_codes), output("out_scale", judge=_judge_scales))

DECLARATIONS = (
    Declaration(
        "scaled_fp8_quant",
        "`input / scale` in e4m3, saturated, and that scale",
        (
            Parameter("input"),
            Parameter("scale", default=None, values=Values.POSITIVE),
            Parameter("use_per_token_if_dynamic", Kind.FLAG, False, keyword_only=True),
            *_OUTPUTS,
        ),
        infer=_infer_scaled,
        reference=_scaled,
        samples=_scaled_samples,
        dtypes=FLOATS,
        details="With no `scale`, the largest finite size in the tensor or the row becomes 448.",
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
    ),
    Declaration(
        "per_token_group_quant_fp8",
        "`x` in e4m3, and a scale for each `group_size` values of a row",
        (
            Parameter("x"),
            Parameter("group_size", Kind.INTEGER),
            Parameter("eps", Kind.SETTING, _EPS),
            Parameter("use_ue8m0", Kind.FLAG, False, keyword_only=True),
            Parameter("gate", default=None, keyword_only=True),
            *_OUTPUTS,
        ),
        infer=_infer_grouped,
        reference=_grouped,
        samples=_grouped_samples,
        dtypes=FLOATS,
        details=(
            "A scale is the group's largest finite size, or `eps`, over 448. `use_ue8m0` rounds it "
            "up to a power of two. With `gate`, the values are `x * silu(gate)`, in fp32."
        ),
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
    ),
)
