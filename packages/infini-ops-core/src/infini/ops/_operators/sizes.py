"""Sizes of tensors, and coarse ones for tuning signatures."""

from __future__ import annotations

import math

import torch


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to its last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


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
