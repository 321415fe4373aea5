"""Forward and backward passes in bf16, beside the better of torch and Liger.

It needs `liger-kernel`. Arguments pick among `operators`, `loss` and `model`. Times are as in
`throughput.py`, and host time is the wall clock over small forward calls. A model's step includes
torch's fused AdamW, and its peak memory is that of a warm step.
"""

from __future__ import annotations

import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from host_time import randn
from report import Row, print_table
from shapes import random_model
from throughput import seconds
from torch import Tensor
from torch.nn import functional

import infini.ops as ops

TOKENS, HIDDEN, WORDS, EPS = 16384, 4096, 151936, 1e-6
liger = importlib.import_module("liger_kernel.transformers.functional")


def both_passes(forward: Any, *inputs: Tensor) -> Callable[[], object]:
    """Liger overwrites the gradient and some inputs, so each side has its own."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(forward(*leaves))
    return lambda: torch.autograd.grad(forward(*leaves), leaves, grad)


def compared(label: str, bars: Any, sides: Any, *inputs: Tensor, **timing: Any) -> Row:
    ours, *others = seconds(*(both_passes(side, *inputs) for side in sides), **timing)
    rivals = ", ".join(f"{time * 1e6:.0f}" for time in others)
    return Row(label, f"{ours * 1e6:.0f} us", rivals, min(others) / ours, *bars)


def host_seconds(work: Callable[[], object], calls: int = 2000) -> float:
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) / calls


def attention() -> Iterator[Row]:
    def theirs(*heads: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in heads)
        attend = functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    sides = functools.partial(ops.flash_attn_with_kvcache, causal=True), theirs
    heads = [randn(4, 2048, count, 128) for count in (16, 8, 8)]
    yield compared("causal attention, its first 100 calls", (), sides, *heads, samples=9)
    host_seconds(both_passes(sides[0], *heads))  # By now the shape has earned cuDNN's kernel.
    yield compared("causal attention, 4 x 2048, heads 16/8", (), sides, *heads, calls=100)
    # A model pays for the change of thread once for all its layers.
    with torch.autograd.set_multithreading_enabled(False):
        row = compared("the same, on one thread", (), sides, *heads, calls=100)
    yield row


def experts(tokens: int = 4096, count: int = 128, k: int = 8, hidden: int = 2048) -> Row:
    ids = torch.rand(tokens, count, device="cuda").topk(k).indices

    def theirs(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor) -> Tensor:
        chosen, order = ids.flatten().sort()
        every = torch.arange(count, device="cuda")
        ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // k], w1.mT, ends).chunk(2, 1)
        results = torch._grouped_mm(functional.silu(gate) * up, w2.mT, ends)[order.argsort()]
        return (results.view(tokens, k, hidden) * weights[..., None].to(x.dtype)).sum(1)

    sides = functools.partial(ops.fused_experts, topk_ids=ids), theirs
    weights = randn(count, 1536, hidden) / hidden**0.5, randn(count, hidden, 768)
    tensors = randn(tokens, hidden), *weights, torch.rand(tokens, k, device="cuda")
    return compared("8 of 128 experts, 4096 tokens", (), sides, *tensors, calls=3, samples=7)


def operators() -> Iterator[Row]:
    x, gate, weight = randn(TOKENS, HIDDEN), randn(TOKENS, HIDDEN), randn(HIDDEN)
    norms = (
        functools.partial(ops.rms_norm, eps=EPS),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
        lambda x, weight: liger.liger_rms_norm(x, weight, EPS),
    )
    yield compared("rms_norm", (1.3, 2), norms, x, weight)
    gated = ops.swiglu, lambda x, g: x * functional.silu(g), lambda x, g: liger.liger_swiglu(g, x)
    yield compared("swiglu", (1.05, 1.25), gated, x, gate)
    layer_norms = (
        functools.partial(ops.layer_norm, eps=EPS),
        lambda x, *affine: functional.layer_norm(x, (HIDDEN,), *affine, EPS),  # type: ignore[call-arg]
        lambda x, *affine: liger.liger_layer_norm(x, *affine, EPS),
    )
    yield compared("layer_norm", (), layer_norms, x, weight, weight)
    yield compared("softmax", (), (ops.softmax, lambda x: x.softmax(-1)), x)
    words = torch.randint(WORDS, (TOKENS,), device="cuda")
    tables = [functools.partial(side, words) for side in (ops.embedding, functional.embedding)]
    yield compared("embedding, of 1024 wide", (), tables, randn(WORDS, 1024))
    yield from attention()
    yield experts()

    small = x[:1].clone().requires_grad_(), weight
    ours, theirs = (host_seconds(functools.partial(norm, *small)) for norm in norms[:2])
    times = f"{ours * 1e6:.1f} us", f"{theirs * 1e6:.1f} us"
    yield Row("host time of a small rms_norm", *times, theirs / ours, 0.65, 1)


def loss() -> Iterator[Row]:
    x = randn(TOKENS, HIDDEN)
    matrix, target = randn(WORDS, HIDDEN) / HIDDEN**0.5, torch.randint(WORDS, (TOKENS,)).cuda()
    losses = (
        lambda x, matrix: ops.linear_cross_entropy(x, matrix, target),
        lambda x, matrix: functional.cross_entropy(functional.linear(x, matrix), target),
        lambda x, matrix: liger.liger_fused_linear_cross_entropy(x, matrix, target),
    )
    yield compared("the loss", (1.0, 1.12), losses, x, matrix, calls=1, samples=7)
    step = both_passes(losses[0], x, matrix)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    extra = torch.cuda.max_memory_allocated() - before - x.nbytes - matrix.nbytes
    yield Row("its GiB beside the gradients", "", "", extra / 2**30, 2, lower_is_better=True)


def model_step(prepare: Callable[[Any], object]) -> tuple[float, float, float]:
    """Its seconds, its peak GiB, and the last loss."""
    model = random_model("Qwen3-0.6B", "cuda").train()
    prepare(model)
    optimizer, times = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    tokens = torch.randint(WORDS, (4, 2048), generator=torch.Generator().manual_seed(0)).cuda()
    for _ in range(10):
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        value = model(tokens, labels=tokens, use_cache=False).loss
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:]), torch.cuda.max_memory_allocated() / 2**30, value.item()


def model() -> Iterator[Row]:
    """Liger patches the model's file, so it goes last."""
    patch = importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3
    sides = lambda m: ops.accelerate(m, training=True), lambda m: None, lambda m: patch(model=m)
    times, peaks, losses = zip(*map(model_step, sides), strict=True)

    def cells(values: Any, form: str) -> tuple[str, str]:
        return format(values[0], form), ", ".join(format(value, form) for value in values[1:])

    yield Row("a step of Qwen3-0.6B, s", *cells(times, ".4f"), min(times[1:]) / times[0], 1.03, 1.2)
    yield Row("its GiB, over Liger's", *cells(peaks, ".2f"), peaks[0] / peaks[2], 1, None, True)
    yield Row("its tenth loss, over torch's", *cells(losses, ".4f"), losses[0] / losses[1])


if __name__ == "__main__":
    for part in sys.argv[1:] or ("operators", "loss", "model"):
        title = f"Speed over torch and Liger: {torch.cuda.get_device_name()}"
        print_table(title, list(globals()[part]()))
