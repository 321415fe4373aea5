"""What the delta rule's kernels read of a token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton.common import widen
from infini.ops._backends.triton.deferred import jit

if TYPE_CHECKING:
    import triton.language as tl


@jit
def row_of(
    base: tl.tensor, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor
) -> tl.tensor:
    first: tl.constexpr = len(strides) - 3
    return base + head * strides[first] + token * strides[first + 1] + batch * strides[first + 2]


@jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@jit
def gates(
    g: tl.tensor,
    beta: tl.tensor,
    head: tl.tensor,
    A_log: tl.tensor,
    A_log_strides: tl.tuple,
    dt_bias: tl.tensor,
    dt_bias_strides: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """The log of the decay, and the share of the error that is corrected."""
    decay, share = widen(g), widen(beta)
    if A_log is not None:
        if dt_bias is not None:
            decay += widen(tl.load(dt_bias + head * dt_bias_strides[0]))
        rate = tl.exp(widen(tl.load(A_log + head * A_log_strides[0])))
        decay, share = -rate * _softplus(decay), 1 / (1 + tl.exp(-share))
    return decay, share
