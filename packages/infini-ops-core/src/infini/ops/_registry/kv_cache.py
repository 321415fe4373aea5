"""How a device's kernels want a paged KV cache to lie in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from infini.ops._errors import ArgumentValueError


@dataclass(frozen=True)
class KVCacheLayout:
    """Any other layout is valid too, but may be left to a slower slot.

    Args:
        order: Within a block, tokens are outermost in "NHD", and heads in "HND".
        block_size: Tokens in a block.
    """

    order: Literal["NHD", "HND"] = "NHD"
    block_size: int = 16

    def __post_init__(self) -> None:
        if self.order not in ("NHD", "HND"):
            raise ArgumentValueError(f"`order` must be 'NHD' or 'HND', not {self.order!r}")
        if not isinstance(self.block_size, int) or self.block_size < 1:
            raise ArgumentValueError(f"`block_size` must be positive, not {self.block_size!r}")

    def zeros(
        self,
        blocks: int,
        heads: int,
        head_size: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> torch.Tensor:
        """A cache so laid out, shaped `[blocks, block_size, heads, head_size]` as ever."""
        sizes = (self.block_size, heads) if self.order == "NHD" else (heads, self.block_size)
        cache = torch.zeros((blocks, *sizes, head_size), dtype=dtype, device=device)
        return cache if self.order == "NHD" else cache.transpose(1, 2)
