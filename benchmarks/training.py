"""A forward and a backward pass in bf16, beside the better of torch and Liger.

It needs `liger-kernel`. Device times are as in `throughput.py`, and host time is the wall clock
over small calls.
"""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from host_time import randn
from report import Row, print_table
from throughput import seconds
from torch import Tensor
from torch.nn import functional

import infini.ops as ops

TOKENS, HIDDEN, WORDS, EPS = 16384, 4096, 151936, 1e-6


def both_passes(forward: Any, *inputs: Tensor) -> Callable[[], object]:
    """Liger overwrites the gradient and some inputs, so each side has its own."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(forward(*leaves))
    return lambda: torch.autograd.grad(forward(*leaves), leaves, grad)


def compared(label: str, bars: Any, sides: Any, *inputs: Tensor, calls: int = 10) -> Row:
    ours, *others = seconds(*(both_passes(side, *inputs) for side in sides), calls=calls)
    rivals = ", ".join(f"{time * 1e6:.0f}" for time in others)
    return Row(label, f"{ours * 1e6:.0f} us", rivals, min(others) / ours, *bars)


def host_seconds(work: Callable[[], object], calls: int = 2000) -> float:
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) / calls


def rows() -> Iterator[Row]:
    liger = importlib.import_module("liger_kernel.transformers.functional")
    x, gate, weight = randn(TOKENS, HIDDEN), randn(TOKENS, HIDDEN), randn(HIDDEN)
    norms = (
        functools.partial(ops.rms_norm, eps=EPS),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
        lambda x, weight: liger.liger_rms_norm(x, weight, EPS),
    )
    yield compared("rms_norm", (1.3, 2), norms, x, weight)
    gated = ops.swiglu, lambda x, g: x * functional.silu(g), lambda x, g: liger.liger_swiglu(g, x)
    yield compared("swiglu", (1.05, 1.25), gated, x, gate)

    small = x[:1].clone().requires_grad_(), weight
    ours, theirs = (host_seconds(functools.partial(norm, *small)) for norm in norms[:2])
    times = f"{ours * 1e6:.1f} us", f"{theirs * 1e6:.1f} us"
    yield Row("host time of a small rms_norm", *times, theirs / ours, 0.65, 1)

    matrix, target = randn(WORDS, HIDDEN) / HIDDEN**0.5, torch.randint(WORDS, (TOKENS,)).cuda()
    losses = (
        lambda x, matrix: ops.linear_cross_entropy(x, matrix, target),
        lambda x, matrix: functional.cross_entropy(functional.linear(x, matrix), target),
        lambda x, matrix: liger.liger_fused_linear_cross_entropy(x, matrix, target),
    )
    yield compared("the loss", (1.0, 1.12), losses, x, matrix, calls=1)
    step = both_passes(losses[0], x, matrix)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    extra = torch.cuda.max_memory_allocated() - before - x.nbytes - matrix.nbytes
    yield Row("its GiB beside the gradients", "", "", extra / 2**30, 2, lower_is_better=True)


if __name__ == "__main__":
    print_table(f"Speed over torch and Liger: {torch.cuda.get_device_name()}", list(rows()))
