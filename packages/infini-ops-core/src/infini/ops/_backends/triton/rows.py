"""What the launches of kernels that reduce a row and then rewrite it share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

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


def row_variants(rows: Callable[[Call], Tensor]) -> tuple[planning.Variants, planning.Variants]:
    """The usual ones and the extra ones, for the tensor whose last dimension is reduced."""
    extra = ((512, 512), (2048, 1024), (8192, 512), (8192, 1024))
    return (
        lambda call: _options(bucket(rows(call).shape[-1]), ((2048, 512), (1024, 256))),
        lambda call: _options(bucket(rows(call).shape[-1]), extra),
    )


def placed(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """A kernel's arguments for the call's tensors of those names, which have one shape."""
    sizes, strides = planning.located(*tensors.values())
    first = next(iter(tensors.values()))
    return {
        **{name: name for name in tensors},
        **{f"{name}_strides": own for name, own in zip(tensors, strides, strict=True)},
        "rows": first.shape[:-1].numel(),
        "width": planning.multiple(first.shape[-1], planning.lanes(first)),
        "sizes": sizes,
    }


def rows_launch(tensors: dict[str, Tensor], rows_each: int, block: int, **rest: Any) -> Launch:
    """Takes each tensor under the name of the kernel's parameter for its strides."""
    input = tensors["input_strides"]
    *shape, width = input.shape
    rows, count = input.numel() // width, planning.lanes(input)
    strides = list(map(Tensor.stride, tensors.values()))
    separate = planning.dimensions(shape, *strides) or [(1, (width,) * len(tensors))]
    sizes, steps = zip(*planning.merged(separate, len(tensors)), strict=True)
    for (name, tensor), own, outer in zip(tensors.items(), strides, zip(*steps)):  # noqa: B905
        rest[name] = planning.hinted(planning.is_aligned(tensor), (own[-1], *outer), count)
    return Launch(
        (planning.blocks(rows, rows_each),),
        input="input",
        rows=rows,
        width=planning.multiple(width, count),
        sizes=sizes[:-1],
        ONE_PASS=width <= block,
        **rest,
    )
