"""The gradient of the experts' weights, a tile of one expert's to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import round_to_tf32, store, widen
from infini.ops._backends.triton.deferred import INTERPRETED, jit
from infini.ops._backends.triton.matmul import tile_options
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl

# The last needs less shared memory, for smaller devices.
_NARROW = tile_options((128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (64, 128, 32, 4, 3))
_FP32 = tile_options((64, 64, 16, 4, 3))


@jit
def grouped_outer(
    mat_a: tl.tensor,
    mat_b: tl.tensor,
    offs: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    offs_step: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Strides run from the last dimension."""
    program, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK_N), tl.cdiv(m, BLOCK_M)
    group = program // (across * down)
    lefts = program // across % down * BLOCK_M + tl.arange(0, BLOCK_M)
    rights = program % across * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.maximum(tl.load(offs + (group - 1) * offs_step, group > 0, 0), 0).to(tl.int64)
    length = tl.minimum(tl.load(offs + group * offs_step), rows) - start
    depth = tl.arange(0, BLOCK_K)
    a = mat_a + (lefts[:, None] * a_strides[0] + (start + depth)[None, :] * a_strides[1])
    b = mat_b + (rights[None, :] * b_strides[0] + (start + depth)[:, None] * b_strides[1])
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(tl.maximum(length, 0), BLOCK_K).to(tl.int32)):
        done = tl.cast(step, tl.int64) * BLOCK_K
        inside = depth < length - done
        left = tl.load(a + done * a_strides[1], (lefts < m)[:, None] & inside[None, :], 0.0)
        right = tl.load(b + done * b_strides[1], (rights < n)[None, :] & inside[:, None], 0.0)
        if left.dtype == tl.float32 and PRECISION != "ieee":
            left, right = round_to_tf32(left), round_to_tf32(right)
        if INTERPRETED:
            left, right = widen(left), widen(right)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    places = out + group * out_strides[2]
    places += lefts[:, None] * out_strides[1] + rights[None, :] * out_strides[0]
    store(places, total, (lefts < m)[:, None] & (rights < n)[None, :])


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int) -> Launch:
    mat_a, mat_b, offs, out = call.arguments
    (groups, m, n), lanes = out.shape, planning.lanes(out)
    return Launch(
        (groups * planning.blocks(m, BLOCK_M) * planning.blocks(n, BLOCK_N),),
        **{name: name for name in call.declaration.positions},
        rows=len(mat_a),
        m=planning.multiple(m, lanes),
        n=planning.multiple(n, lanes),
        offs_step=offs.stride(0),
        a_strides=planning.strides_of(mat_a),
        b_strides=planning.strides_of(mat_b),
        out_strides=planning.strides_of(out),
        PRECISION="ieee" if out.dtype is torch.float32 and not call.allow_tf32 else None,
    )


def _declines(call: Call) -> str | None:
    if len(call["mat_a"]) == 0 and call["out"].numel():
        return "it takes no empty factor"
    return planning.declines_dtypes(call, "out")


IMPLEMENTATIONS = [
    planning.implementation(
        "grouped_outer",
        grouped_outer,
        _launch,
        lambda call: _FP32 if call["out"].dtype is torch.float32 else _NARROW,
        lambda call: (),
        _declines,
        unmeasured=True,
    )
]
