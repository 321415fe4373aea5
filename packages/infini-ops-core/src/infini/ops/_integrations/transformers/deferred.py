"""Keys and values that our attention takes as they are stored, and anything else computes first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Deferred:
    """A model passes it along as the tensor that it stands for."""

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor()[index]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        return function(*computed(args), **{k: computed(v) for k, v in (keywords or {}).items()})


def computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(computed, value))
    return value.tensor() if isinstance(value, Deferred) else value


class Quantized(Deferred):
    """`[B, heads, S, D]` in fp8, with a scale for each head."""

    def __init__(self, stored: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.stored, self.scale, self.dtype = stored, scale, dtype
        self.shape, self.device = stored.shape, stored.device

    def tensor(self) -> Tensor:
        return (self.stored.float() * self.scale[:, None, None]).to(self.dtype)


def as_stored(states: Any) -> tuple[Tensor, Tensor | None]:
    """With its scale, if it has one."""
    return (states.stored, states.scale) if type(states) is Quantized else (computed(states), None)
