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


def stored_bytes(*values: object) -> int:
    """Of the tensors among them. A broadcast one counts as what it stores."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return sum(min(span_bytes(t), t.numel() * t.element_size()) for t in tensors)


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


def reduction_sizes(input: torch.Tensor, dim: int | None) -> dict[str, int]:
    """The reduced size is rounded too: it is often a sequence length."""
    if dim is None or input.dim() == 0:
        return {"width": bucket(input.numel())}
    *outer, width = input.shape[: dim % input.dim() + 1]
    inner = math.prod(input.shape[len(outer) + 1 :])
    return {"rows": bucket(math.prod(outer)), "width": bucket(width), "inner": bucket(inner)}
