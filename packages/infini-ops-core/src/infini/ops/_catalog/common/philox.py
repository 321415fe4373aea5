"""Philox4x32-10 (Salmon et al., 2011), on 32-bit words held in int64 tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def halves(value: Tensor) -> tuple[Tensor, Tensor]:
    """The low word, then the high one."""
    return value & WORD, (value >> 32) & WORD


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    a, b, c, d = counter
    for turn in range(10):
        keys = [(word + turn * step) & WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
        # A product may wrap past 2**63, which leaves its bits right.
        (low_a, high_a), (low_c, high_c) = halves(a * _MULTIPLIERS[0]), halves(c * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
    return [a, b, c, d]
