"""Coarse sizes for tuning signatures."""

from __future__ import annotations

import math

import torch


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << max(size - 1, 0).bit_length()


def rows_of(tensor: torch.Tensor) -> int:
    return bucket(math.prod(tensor.shape[:-1]))


def coarse_shape(tensor: torch.Tensor) -> str:
    """For operators in which any dimension may vary at run time."""
    return f"{rows_of(tensor)}x{bucket(tensor.shape[-1]) if tensor.dim() else 1}"


def row_sizes(input: torch.Tensor, *_: object) -> dict[str, int]:
    """For operators over rows whose width the model fixes."""
    return {"rows": rows_of(input), "width": input.shape[-1]}
