"""An embedding's gradient without a sort: one token of each index collects the others' rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, locate, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options

if TYPE_CHECKING:
    import triton.language as tl

_STRIP = 1024


@jit
def _tile(width: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tuple:
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_SIZE)
    row = program // strips * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return row, program % strips * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]


@jit
def collect(
    grad: tl.tensor,
    input: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    padding: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    grad_strides: tl.tuple,
    input_strides: tl.tuple,
    ADDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A first launch clears `sums` and elects `leaders`, and a second adds to the leaders' rows."""
    token, column = _tile(width, BLOCK_ROWS, BLOCK_SIZE)
    index = tl.load(input + locate(token, sizes, input_strides), token < tokens, -1).to(tl.int64)
    counts = (index >= 0) & (index < count) & (index != padding)
    mask = counts & (column < width)
    if ADDS:
        leader = tl.load(leaders + index, counts, 0).to(tl.int64)
        values = widen(tl.load(cells(grad, grad_strides, sizes, token, column), mask))
        tl.atomic_add(sums + leader * width + column, values, mask, sem="relaxed")
    else:
        tl.store(leaders + index, token.to(tl.int32), counts)
        tl.store(sums + token * width + column, 0.0, mask)


@jit
def spread(
    input: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    padding: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`leaders` was never cleared. An entry is real if the token that it names has its index."""
    row, column = _tile(width, BLOCK_ROWS, BLOCK_SIZE)
    leader = tl.load(leaders + row, (row < count) & (row != padding), -1).to(tl.int64)
    is_token = (leader >= 0) & (leader < tokens)
    index = tl.load(input + locate(leader, sizes, input_strides), is_token, -1)
    values = tl.load(sums + leader * width + column, (index == row) & (column < width), 0.0)
    places = out + row * out_strides[1] + column * out_strides[0]
    store(places, values, (row < count) & (column < width))


def _launch(call: Call, **tile: int) -> Launches:
    grad, input, count = call.arguments[:3]
    tokens, width = input.numel(), grad.shape[-1]
    sizes, (grad_strides, (_, *input_strides)) = planning.located(grad, input[..., None])
    shared: dict[str, Any] = {name: name for name in ("input", "leaders", "sums")} | tile
    shared |= {"tokens": tokens, "count": count, "padding": call["padding_idx"], "sizes": sizes}
    shared |= {"width": planning.multiple(width, planning.lanes(grad))}
    shared["input_strides"] = tuple(input_strides)

    def grid(rows: int) -> tuple[int]:
        strips = planning.blocks(width, tile["BLOCK_SIZE"])
        return (planning.blocks(rows, tile["BLOCK_ROWS"]) * strips,)

    launches = Launches(leaders=((count,), torch.int32), sums=((tokens, width), torch.float32))
    for adds in (False, True):
        own = {"grad": "grad", "grad_strides": grad_strides, "ADDS": adds}
        launches.add(collect, Launch(grid(tokens), **shared, **own))
    strides = planning.strides_of(call["out"])
    launches.add(spread, Launch(grid(count), **shared, out="out", out_strides=strides))
    return launches


def _variants(call: Call) -> list[Options]:
    size = min(bucket(call["grad"].shape[-1]), _STRIP)
    return [Options(4, None, {"BLOCK_ROWS": 4 * _STRIP // size, "BLOCK_SIZE": size})]


def _declines(call: Call) -> str | None:
    if call["grad"].numel() == 0:
        return "it takes no empty input"
    if call["scale_grad_by_freq"] or call["input"].numel() >= 1 << 31:
        return "it takes no `scale_grad_by_freq`, and under 2**31 tokens"
    if torch.are_deterministic_algorithms_enabled():
        return "it adds in no fixed order"
    return planning.declines_dtypes(call, "grad")


IMPLEMENTATIONS = [
    planning.implementation(
        "embedding_backward",
        collect,
        _launch,
        _variants,
        lambda call: (),
        _declines,
        unmeasured=True,
    )
]
