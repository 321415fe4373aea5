"""A device's bandwidth and arithmetic rate, as torch's copy and matrix product reach them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from infini.ops._bench.job import Tensors
from infini.ops._bench.timing import sample
from infini.ops._registry.platform import Platform
from infini.ops._torch_probes import cpu_precision, tf32_setting

_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_SECONDS = 0.01
_HALVINGS = 16
_HALVES = (torch.float16, torch.bfloat16)


def _best_seconds(platform: Platform, function: Callable[[], object]) -> float:
    first = min(sample(platform, function, 1) for _ in range(2))
    calls = int(min(20, 1 + _LONG_SECONDS / first))
    return min(sample(platform, function, calls) for _ in range(5))


@functools.cache
def _copy_rate(platform: Platform, moved: int, threads: int) -> float | None:
    if not platform.runtime.has_memory(platform.device, 2 * moved):
        return None
    source, target = (torch.ones(moved // 8, device=platform.device) for _ in range(2))
    return moved / _best_seconds(platform, lambda: target.copy_(source))


def bytes_per_second(platform: Platform, moved: int) -> float | None:
    """Read and written, in whichever cache or memory holds that many bytes.

    A small copy is mostly its launch, so this is the best among those of that size and up.
    """
    most = max(256 << 20, 16 * platform.runtime.cache_bytes(platform.device))
    sizes = [most >> halvings for halvings in range(_HALVINGS)]
    sizes = [size for size in sizes if size == most or 2 * size > moved]
    rates = (_copy_rate(platform, size, torch.get_num_threads()) for size in sizes)
    return max(filter(None, rates), default=None)


def flops_per_second(platform: Platform, dtype: torch.dtype) -> float | None:
    """Or fp32's, if that is higher: a device without the dtype's instructions can widen it."""
    switches = torch.get_num_threads(), tf32_setting(), cpu_precision()
    dtypes = {dtype, torch.float32} if dtype in _HALVES else {dtype}
    return max(filter(None, (_product_rate(platform, d, *switches) for d in dtypes)), default=None)


@functools.cache
def _product_rate(platform: Platform, dtype: torch.dtype, *switches: object) -> float | None:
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
