"""Launches of `rms_norm`."""

from __future__ import annotations

import functools

from infini.ops._backends.triton import planning
from infini.ops._operators.sizes import bucket
from infini.ops._triton_options import Options
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

# A wider row is read twice, instead of being held in registers.
_MAX_HELD = 16384
_LOOP_BLOCK = 4096


@functools.cache
def _options(width: int, shapes: tuple[tuple[int, int], ...]) -> list[Options]:
    """Each shape is the least elements in a program, and the elements per warp."""
    block = width if width <= _MAX_HELD else _LOOP_BLOCK
    options = {}
    for least, per_warp in shapes:
        rows = max(1, least // block)
        warps = min(16, max(1, rows * block // per_warp))
        options[rows, warps] = Options(warps, None, {"BLOCK_ROWS": rows, "BLOCK_SIZE": block})
    return list(options.values())


def _variants(call: Call) -> list[Options]:
    return _options(bucket(call["input"].shape[-1]), ((2048, 512), (1024, 256)))


def _extra_variants(call: Call) -> list[Options]:
    shapes = ((512, 512), (2048, 1024), (8192, 512), (8192, 1024))
    return _options(bucket(call["input"].shape[-1]), shapes)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    input, weight, _, out = call.arguments
    width = input.shape[-1]
    rows, count = input.numel() // width, planning.lanes(input)
    separate = planning.dimensions(input.shape[:-1], input.stride(), out.stride())
    joined = planning.merged(separate or [(1, (width, width))], 2)
    input_step, *input_strides = planning.hinted(
        input, [input.stride(-1), *(strides[0] for _, strides in joined)], count
    )
    out_step, *out_strides = planning.hinted(
        out, [out.stride(-1), *(strides[1] for _, strides in joined)], count
    )
    return Launch(
        (planning.blocks(rows, BLOCK_ROWS),),
        input="input",
        weight="weight",
        out="out",
        eps="eps",
        rows=rows,
        width=planning.multiple(width, count),
        sizes=[size for size, _ in joined[:-1]],
        input_strides=input_strides,
        out_strides=out_strides,
        input_step=input_step,
        weight_step=planning.hinted(weight, weight.stride(), count)[0],
        out_step=out_step,
        ONE_PASS=width <= BLOCK_SIZE,
    )


KERNELS = {"rms_norm": planning.kernel("rms_norm", _launch, _variants, _extra_variants)}
