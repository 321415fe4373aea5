"""Activations to FP8. A row here is the values that share a scale."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, locate, widen
from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit
from infini.ops._backends.triton.fp8 import as_bytes, encode
from infini.ops._backends.triton.rows import row_variants
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options

if TYPE_CHECKING:
    import triton.language as tl

_LARGEST = constexpr(448.0)
_BLOCK = constexpr(4096)
_EPS = 1e-10


@jit
def _finite_sizes(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0)


@jit
def _store_codes(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Some targets convert through fp16. Rounding to odd in 8 bits first makes that exact."""
    values = tl.clamp(values, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL)
    bits = values.to(tl.int32, bitcast=True)
    values = (((bits & 0xFFFF) + 0xFFFF | bits) & -0x10000).to(tl.float32, bitcast=True)
    if INTERPRETED:  # It gets subnormals and NaN wrong.
        tl.store(as_bytes(places), encode(values, tl.full((1,), 1, tl.float32), False), mask)
    else:
        tl.store(places, values.to(tl.float8e4nv), mask)


@jit
def _values(
    input: tl.tensor,
    gate: tl.tensor,
    input_strides: tl.tuple,
    gate_strides: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    values = widen(tl.load(cells(input, input_strides, sizes, row, column), mask, 0.0))
    if gate is not None:
        gates = widen(tl.load(cells(gate, gate_strides, sizes, row, column), mask, 0.0))
        values *= gates / (1 + tl.exp(-gates))
    return values


@jit
def quantize(
    input: tl.tensor,
    gate: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    gate_strides: tl.tuple,
    out_strides: tl.tuple,
    scales_strides: tl.tuple,
    ROUNDS_UP: tl.constexpr,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """By the one scale that is `given`, or else by each row's own. An output may be `None`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    if ONE_PASS:
        mask = (row < rows) & (column < width)
        held = _values(input, gate, input_strides, gate_strides, sizes, row, column, mask)
    if given is not None:
        scale = tl.load(given)
        if scales is not None:
            tl.store(scales, scale, tl.program_id(0) == 0)
    else:
        if ONE_PASS:
            peaks = _finite_sizes(held)
        else:
            peaks = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
            for start in range(0, width, BLOCK_SIZE):
                at = start + column
                inside = (row < rows) & (at < width)
                values = _values(input, gate, input_strides, gate_strides, sizes, row, at, inside)
                peaks = tl.maximum(peaks, _finite_sizes(values))
        scale = tl.math.div_rn(tl.maximum(tl.max(peaks, 1), eps), _LARGEST)[:, None]
        if ROUNDS_UP:
            bits = scale.to(tl.int32, bitcast=True) + 0x7FFFFF
            scale = (bits & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(scales + locate(row, sizes, scales_strides, 1), scale, row < rows)
    if out is not None:
        if ONE_PASS:
            _store_codes(cells(out, out_strides, sizes, row, column), held / scale, mask)
        else:
            for start in range(0, width, BLOCK_SIZE):
                at = start + column
                inside = (row < rows) & (at < width)
                part = _values(input, gate, input_strides, gate_strides, sizes, row, at, inside)
                _store_codes(cells(out, out_strides, sizes, row, at), part / scale, inside)


@jit
def largest(values: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    found = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, count, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        found = tl.maximum(found, tl.load(values + place, place < count, 0.0))
    tl.store(out, tl.max(found, 0))


def _as_rows(call: Call, tensor: Tensor) -> Tensor:
    if call.operator == "scaled_fp8_quant":
        return tensor
    size = call["group_size"]
    return tensor.view(*tensor.shape[:-1], tensor.shape[-1] // size, size)


def _pass(call: Call, each: Tensor, tile: dict[str, int], **arguments: Any) -> Launch:
    """`each` is laid out as the rows' scales are."""
    input, out = (_as_rows(call, tensor) for tensor in (call.arguments[0], call["out"]))
    given = {"given": None, "out": "out", "scales": "out_scale", "eps": _EPS, "ROUNDS_UP": False}
    given |= {"gate": None, "gate_strides": None}
    tensors = {"input_strides": input, "out_strides": out, "scales_strides": each}
    if "gate" in arguments:
        tensors["gate_strides"] = _as_rows(call, call["gate"])
    sizes, strides = planning.located(*tensors.values())
    rows, width = math.prod(input.shape[:-1]), input.shape[-1]
    return Launch(
        (planning.blocks(rows, tile["BLOCK_ROWS"]),),
        **given | tile | arguments | dict(zip(tensors, strides, strict=True)),
        input=call.declaration.parameters[0].name,
        rows=rows,
        width=planning.multiple(width, planning.lanes(out)),
        sizes=sizes,
        ONE_PASS=width <= tile["BLOCK_SIZE"],
    )


def _launch_grouped(call: Call, **tile: int) -> Launch:
    scales, gate = call["out_scale"][..., None], {} if call["gate"] is None else {"gate": "gate"}
    return _pass(call, scales, tile, eps=float(call["eps"]), ROUNDS_UP=call["use_ue8m0"], **gate)


def _launch_scaled(call: Call, **tile: int) -> Launch | Launches:
    if call["scale"] is not None:
        return _pass(call, call["out"], tile, given="scale")
    if call["use_per_token_if_dynamic"]:
        return _pass(call, call["out_scale"], tile)
    each = torch.empty((*call["input"].shape[:-1], 1), device=call.device)
    launches = Launches(each=(each.shape, torch.float32))
    launches.add(quantize, _pass(call, each, tile, out=None, scales="each"))
    reduction = Launch((1,), values="each", out="out_scale", count=each.numel())
    launches.add(largest, reduction, Options(8, 1, {}))
    launches.add(quantize, _pass(call, each, tile, given="out_scale", scales=None))
    return launches


def _declines(call: Call) -> str | None:
    is_empty = call["out"].numel() == 0 and call["out_scale"].numel() > 0
    return "it takes no empty input" if is_empty else None


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        quantize,
        launch,
        *row_variants(lambda call: _as_rows(call, call.arguments[0])),
        _declines,
        unmeasured=True,
    )
    for name, launch in (
        ("scaled_fp8_quant", _launch_scaled),
        ("per_token_group_quant_fp8", _launch_grouped),
    )
]
