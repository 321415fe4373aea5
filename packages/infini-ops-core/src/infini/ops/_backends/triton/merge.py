"""Attention over several sets of keys, from the results over each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import LOWEST, cells, locate, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

_MAX_DEPTH = 4096


@jit
def _logs(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    logs = widen(tl.load(places, mask, 0.0))
    return tl.where(mask & (tl.abs(logs) != float("inf")), logs, -float("inf"))


@jit
def _weighted(places: tl.tensor, mask: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """An empty part may hold anything."""
    return widen(tl.load(places, mask & (weights != 0), 0.0)) * weights


@jit
def _total_log(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, float("inf"), peak + tl.log(total))


@jit
def merge(
    a: tl.tensor,
    a_lse: tl.tensor,
    b: tl.tensor,
    b_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    sizes: tl.tuple,
    depth: tl.tensor,
    a_strides: tl.tuple,
    a_lse_strides: tl.tuple,
    b_strides: tl.tuple,
    b_lse_strides: tl.tuple,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    dim, exists = tl.arange(0, PADDED_DEPTH)[None, :], row < rows
    first = _logs(a_lse + locate(row, sizes, a_lse_strides), exists)
    second = _logs(b_lse + locate(row, sizes, b_lse_strides), exists)
    peak, mask = tl.maximum(tl.maximum(first, second), LOWEST), exists & (dim < depth)
    first, second = tl.exp(first - peak), tl.exp(second - peak)
    total = first + second
    mixed = _weighted(cells(a, a_strides, sizes, row, dim), mask, first)
    mixed += _weighted(cells(b, b_strides, sizes, row, dim), mask, second)
    tl.debug_barrier()  # In place, every thread's load must come before any store.
    store(cells(out, out_strides, sizes, row, dim), tl.where(total == 0, 0.0, mixed / total), mask)
    store(lse + locate(row, sizes, lse_strides), _total_log(peak, total), exists)


@jit
def join(
    parts: tl.tensor,
    part_logs: tl.tensor,
    out: tl.tensor,
    softmax_lse: tl.tensor,
    sizes: tl.tuple,
    depth: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The parts are dense, with the splits outermost. A program takes a stretch of one head."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    dim = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    place = split.to(tl.int64) * tl.num_programs(0) + row
    logs = _logs(part_logs + place, split >= 0)
    peak = tl.maximum(tl.max(logs), LOWEST)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights)
    mixed = tl.sum(
        _weighted(parts + place * depth + dim[None, :], dim[None, :] < depth, weights), 0
    )
    result = tl.where(total == 0, 0.0, mixed / total)
    store(cells(out, out_strides, sizes, row, dim), result, dim < depth)
    if softmax_lse is not None:
        tl.store(
            softmax_lse + locate(row, sizes, lse_strides),
            _total_log(peak, total),
            tl.program_id(1) == 0,
        )


def _by_head(lse: Tensor) -> tuple[int, ...]:
    """Its strides in the order of the rows: heads, then tokens."""
    return lse.mT.stride()[::-1]


def joining(call: Call, splits: int) -> Launch:
    """From the scratch tensors `parts` and `part_logs`."""
    out, lse, block = call["out"], call["softmax_lse"], 64
    return Launch(
        (out.shape[:-1].numel(), planning.blocks(out.shape[-1], block)),
        **{name: name for name in ("parts", "part_logs", "out", "softmax_lse")},
        sizes=out.shape[-2:0:-1],
        depth=planning.multiple(out.shape[-1], 4),
        out_strides=planning.strides_of(out),
        lse_strides=None if lse is None else _by_head(lse),
        SPLITS=splits,
        BLOCK_SIZE=block,
    )


def _launch(call: Call, BLOCK_ROWS: int) -> Launch:
    tokens, heads, depth = call["a"].shape
    operands: dict[str, Any] = {name: name for name in call.declaration.positions}
    for name, logs in (("a", "a_lse"), ("b", "b_lse"), ("out", "lse")):
        operands[f"{name}_strides"] = planning.strides_of(call[name])
        operands[f"{logs}_strides"] = _by_head(call[logs])
    return Launch(
        (planning.blocks(tokens * heads, BLOCK_ROWS),),
        rows=tokens * heads,
        sizes=[heads],
        depth=depth and planning.multiple(depth, planning.lanes(call["a"])),
        PADDED_DEPTH=bucket(max(depth, 1)),
        **operands,
    )


def _variants(call: Call) -> list[Options]:
    return [Options(4, None, {"BLOCK_ROWS": max(1024 // bucket(max(call["a"].shape[2], 1)), 1)})]


def _declines(call: Call) -> str | None:
    if call["a"].shape[2] > _MAX_DEPTH:
        return f"it takes heads of up to {_MAX_DEPTH}"
    return planning.declines_non_floats(call)


IMPLEMENTATIONS = [
    planning.implementation(
        "merge_attn_states", merge, _launch, _variants, lambda call: (), _declines, unmeasured=True
    )
]
