"""A matrix operator's arguments, under one set of names."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Terms(NamedTuple):
    """Of `alpha * a @ b + beta * c`."""

    a: Tensor
    b: Tensor
    c: Tensor | None = None
    alpha: Any = 1
    beta: Any = 1
    trans_a: bool = False
    trans_b: bool = False

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a.mT if self.trans_a else self.a, self.b.mT if self.trans_b else self.b

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of `factors`, without the cost of making views."""
        a, b = tuple(self.a.shape), tuple(self.b.shape)
        return (
            (*a[:-2], a[-1], a[-2]) if self.trans_a else a,
            (*b[:-2], b[-1], b[-2]) if self.trans_b else b,
        )
