"""Short ways to fill a declaration's fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from infini.ops.declare import Call, Gradient, Kind, Parameter, Run

PASSED_ON = Gradient(lambda grad, *_: grad)


def always(run: Run) -> Callable[[Call], Run]:
    """For a `direct` or an `eager` that takes every call."""
    return lambda call: run


def shared_gradients(
    formula: Callable[..., Any], names: tuple[str, ...], *reads: str
) -> dict[str, Gradient]:
    """For a formula that gives those of all `names`, in order."""
    return {name: Gradient(formula, reads, part) for part, name in enumerate(names)}


def added(name: str, kind: Kind = Kind.TENSOR, default: Any = None, **fields: Any) -> Parameter:
    """A keyword of schema version 2."""
    return Parameter(name, kind, default, since=2, keyword_only=True, **fields)


class Scale(NamedTuple):
    """The dtype and shapes of a device's benchmark cases."""

    dtype: torch.dtype
    row: tuple[int, int]
    block: tuple[int, int]
    square: tuple[int, int]


def scale_of(device: torch.device) -> Scale:
    if device.type == "cpu":
        return Scale(torch.float32, (1, 4096), (256, 4096), (512, 512))
    return Scale(torch.bfloat16, (1, 4096), (8192, 4096), (4096, 4096))
