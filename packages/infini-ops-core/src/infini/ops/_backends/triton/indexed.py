"""The variants of the kernels that move or turn heads by an index per token."""

from __future__ import annotations

import functools
from collections.abc import Callable

from infini.ops._backends.triton import planning
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Options

_MAX_BLOCK = 256


@functools.cache
def _options(width: int, elements: tuple[int, ...]) -> list[Options]:
    block = min(bucket(max(width, 1)), _MAX_BLOCK)
    return [Options(4, None, {"BLOCK_ROWS": n // block, "BLOCK_SIZE": block}) for n in elements]


def variants(width: Callable[[Call], int]) -> tuple[planning.Variants, planning.Variants]:
    """The usual ones, and the extra ones."""
    return (
        lambda call: _options(width(call), (1024, 2048)),
        lambda call: _options(width(call), (512, 4096)),
    )
