"""The causal convolution. Of a sequence's programs, only the first reads or writes its state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton import planning, sequences
from infini.ops._backends.triton.common import store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.sequences import owned_tokens, sequence_at
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

_MAX_TAPS, _MAX_PARTS = 16, 64
_TENSORS = ("x", "weight", "bias", "state", "out")


@jit
def _inputs(
    x: tl.tensor,
    x_step: tl.tensor,
    state: tl.tensor,
    state_step: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    is_read: tl.tensor,
) -> tl.tensor:
    """`x` is a sequence's first token, and `state` is just past the latest that it keeps."""
    values = widen(tl.load(x + position * x_step, mask & (position >= 0), 0.0))
    if state is not None:
        is_kept = (position < 0) & (position >= tl.where(is_read, -0x7FFFFFFF, 0))
        earlier = tl.load(state + position * state_step, mask & is_kept, 0.0)
        values = tl.where(position < 0, widen(earlier), values)
    return values


@jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    has_initial_state: tl.tensor,
    places: tl.tuple,
    channels: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    ACTIVATES: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    PADDED_KEPT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    number, part = tl.program_id(0).to(tl.int64), tl.program_id(2)
    batch, first, end, slot, is_read = sequence_at(
        number, cu_seqlens, state_indices, has_initial_state, places
    )
    channel = tl.program_id(1).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    exists, state_step = channel < channels, 0
    x += batch * x_strides[2] + first * x_strides[1] + channel * x_strides[0]
    out += batch * out_strides[2] + channel * out_strides[0]
    if state is not None:
        state_step = state_strides[0]
        state += slot * state_strides[2] + channel * state_strides[1] + KEPT * state_step
    start, stop = owned_tokens(number, first, cu_seqlens, places)
    # The first part also has every token that reaches back into the state.
    reach = tl.minimum(first + TAPS, stop)
    share = tl.cdiv(tl.maximum(stop - reach, 0), tl.num_programs(2))
    start = tl.where(part == 0, start, reach + part * share)
    stop = tl.minimum(reach + (part + 1) * share, stop)
    for row in range(start, stop, BLOCK_ROWS):
        token = row + tl.arange(0, BLOCK_ROWS)[:, None]
        is_real = exists & (token >= first) & (token < tl.minimum(end, stop))
        total = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
        for tap in tl.static_range(TAPS):
            position = token - first + tap + 1 - TAPS
            taken = _inputs(x, x_strides[1], state, state_step, position, is_real, is_read)
            factors = weight + channel * weight_strides[1] + tap * weight_strides[0]
            total += taken * widen(tl.load(factors, exists, 0.0))
        if bias is not None:
            total += widen(tl.load(bias + channel * bias_strides[0], exists, 0.0))
        if ACTIVATES:
            total /= 1 + tl.exp(-total)
        store(out + token * out_strides[1], tl.where(is_real, total, 0.0), exists & (token < stop))
    if state is not None:
        back = tl.arange(0, PADDED_KEPT).to(tl.int64)[:, None] - KEPT
        is_kept = exists & (back < tl.where((first < end) & (part == 0), 0, -KEPT))
        latest = _inputs(x, x_strides[1], state, state_step, end - first + back, is_kept, is_read)
        tl.debug_barrier()  # Every thread's load must come before any store.
        store(state + back * state_step, latest, is_kept)


def _length(call: Call) -> int:
    return int(call["x"].shape[:2].numel()) // max(sequences.count_of(call), 1)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    (channels, taps), state = call["weight"].shape, call["state"]
    kept = 0 if state is None else state.shape[2]
    parts = min(max(_length(call) // (4 * BLOCK_ROWS), 1), _MAX_PARTS)
    return Launch(
        (sequences.count_of(call), planning.blocks(channels, BLOCK_SIZE), parts),
        **sequences.placing(call, _TENSORS),
        channels=planning.multiple(channels, planning.lanes(call["x"])),
        ACTIVATES=call["activation"] is not None,
        TAPS=taps,
        KEPT=kept,
        PADDED_KEPT=bucket(max(kept, 1)),
    )


def _variants(call: Call) -> list[Options]:
    """From rounded sizes, so that the calls of one signature agree."""
    is_short = bucket(call["x"].shape[:2].numel()) <= 4 * bucket(sequences.count_of(call))
    tiles = ((1, 128), (1, 512)) if is_short else ((8, 256), (16, 128))
    return [Options(4, 1, {"BLOCK_ROWS": rows, "BLOCK_SIZE": size}) for rows, size in tiles]


def _declines(call: Call) -> str | None:
    if (
        max(call[name].shape[-1] for name in ("weight", "state") if call[name] is not None)
        > _MAX_TAPS
    ):
        return f"it takes up to {_MAX_TAPS} taps"
    return planning.declines_dtypes(call, *_TENSORS) or sequences.declines(call)


IMPLEMENTATIONS = [
    planning.implementation(
        "causal_conv1d", convolve, _launch, _variants, lambda call: (), _declines, unmeasured=True
    )
]
