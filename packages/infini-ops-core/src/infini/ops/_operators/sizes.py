"""Coarse sizes for tuning signatures."""

from __future__ import annotations

import math

import torch


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length() if size else 1


def coarse_shape(tensor: torch.Tensor) -> str:
    """For operators in which any dimension may vary at run time."""
    *leading, last = tensor.shape or (1,)
    return f"{bucket(math.prod(leading))}x{bucket(last)}"


def row_sizes(input: torch.Tensor, *_: object) -> dict[str, int]:
    """For operators over rows whose width the model fixes."""
    *leading, width = input.shape
    return {"rows": bucket(math.prod(leading)), "width": width}
