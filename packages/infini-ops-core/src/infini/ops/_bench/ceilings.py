"""A device's bandwidth and arithmetic rate, as torch's copy and matrix product reach them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from infini.ops._bench.job import Tensors
from infini.ops._bench.timing import sample
from infini.ops._registry.platform import Platform

_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_SECONDS = 0.01


def _best_seconds(platform: Platform, function: Callable[[], object]) -> float:
    first = min(sample(platform, function, 1) for _ in range(2))
    calls = int(min(20, 1 + _LONG_SECONDS / first))
    return min(sample(platform, function, calls) for _ in range(5))


@functools.cache
def bytes_per_second(platform: Platform) -> float | None:
    """Read and written, by a copy that is far larger than the cache."""
    size = max(128 << 20, 8 * platform.runtime.cache_bytes(platform.device))
    if not platform.runtime.has_memory(platform.device, 4 * size):
        return None
    source, target = (torch.ones(size // 4, device=platform.device) for _ in range(2))
    return 2 * size / _best_seconds(platform, lambda: target.copy_(source))


@functools.cache
def flops_per_second(platform: Platform, dtype: torch.dtype) -> float | None:
    """The best over square products, which grow until one takes long."""
    rates = []
    for side in _SIDES if dtype.is_floating_point else ():
        try:
            a, b, out = (Tensors(platform.device).random((side, side), dtype) for _ in range(3))
            seconds = _best_seconds(platform, functools.partial(torch.mm, a, b.T, out=out))
        except RuntimeError:  # No kernel for the dtype, or no memory.
            break
        rates.append(2 * side**3 / seconds)
        if seconds > _LONG_SECONDS:
            break
    return max(rates, default=None)
