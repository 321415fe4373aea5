"""Makes an implementation of an application whose tensors all broadcast to its output."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops.declare import Run, bucket
from infini.ops.plugin import Call, Implementation, triton

# From an operator's arguments, the application's: its output first, then tensors and floats.
Operands = Callable[..., Sequence[Tensor | float]]

_TILE, _LEAST_WIDTH, _MAX_ROW = 2048, 32, 32768
_ELEMENTS_PER_WARP, _MAX_WARPS = 512, 16
# NineToothed's offsets have 32 bits, and a last tile reaches past its tensor.
_MAX_SPAN = (1 << 31) - _MAX_ROW

_making = threading.Lock()  # `make` keeps its state on the application.


@functools.cache
def _kernel(application: Callable[..., None], ranks: tuple[int, ...], width: int) -> Any:
    """Its sizes are fixed: NineToothed would tune an open one by rerunning it on the caller's."""
    import ninetoothed

    tile = (*[1] * ranks[0], max(_TILE // width, 1), width)[-ranks[0] :]
    warps = min(max(math.prod(tile) // _ELEMENTS_PER_WARP, 1), _MAX_WARPS)

    def arrangement(*tensors: Any) -> tuple[Any, ...]:
        return tuple(tensor.tile(tile) if tensor.ndim else tensor for tensor in tensors)

    with _making:
        tensors = [ninetoothed.Tensor(rank, other=0) for rank in ranks]
        return ninetoothed.make(arrangement, application, tensors, num_warps=warps, num_stages=1)


def _dimensions(tensors: Sequence[Tensor], by_rows: bool) -> list[planning.Dimension]:
    """As few as will do. Tiles cover the last two: the longest of the rest, and the fastest."""
    shape = tensors[0].shape
    strides = [planning.broadcast_strides(t.shape, t.stride(), len(shape)) for t in tensors]
    row = [(shape[-1], tuple(own[-1] for own in strides))] if by_rows else []
    separate = planning.dimensions(shape[: len(shape) - len(row)], *strides)
    separate.sort(key=lambda dimension: dimension[1][0])
    fastest, *rest = row + planning.merged(separate, len(tensors))
    return [*sorted(rest), fastest]


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in steps)


def implementation(
    operator: str,
    application: Callable[..., None],
    operands: Operands,
    *,
    by_rows: bool = False,
    declines: Callable[[Call], str | None] = planning.declines_non_floats,
    schema_version: int = 1,
) -> Implementation:
    """With `by_rows`, a tile holds whole rows, padded with zeros."""

    def declines_call(call: Call) -> str | None:
        if any(isinstance(value, Tensor) and _span(value) > _MAX_SPAN for value in call.arguments):
            return f"it takes tensors that span up to {_MAX_SPAN} elements"
        if by_rows and call.arguments[0].shape[-1] > _MAX_ROW:
            return f"it takes rows of up to {_MAX_ROW}"
        return declines(call)

    def prepare(call: Call, variant: str) -> Run:
        values = operands(*call.arguments)
        tensors = [value for value in values if isinstance(value, Tensor)]
        shape, steps = zip(*_dimensions(tensors, by_rows), strict=True)
        each = zip(*steps, strict=True)
        strides = [next(each) if isinstance(value, Tensor) else None for value in values]
        ranks = tuple(len(own or ()) for own in strides)
        width = max(shape[-1], _LEAST_WIDTH) if len(shape) > 1 else _TILE
        kernel = _kernel(application, ranks, bucket(width if by_rows else min(width, _TILE)))

        def run(*arguments: Any) -> None:
            given: Any = zip(operands(*arguments), strides, strict=True)
            kernel(*[value.as_strided(shape, own) if own else value for value, own in given])

        return run

    return Implementation(
        operator,
        9,
        prepare=prepare,
        name="make",
        declines=declines_call,
        synchronizes=triton.interprets(),
        schema_version=schema_version,
        unmeasured=False,
    )
