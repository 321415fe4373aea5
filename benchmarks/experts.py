"""`fused_experts` in bf16, with random routing, tuned as a first call tunes it.

On a GPU it is replayed from a graph, beside torch's sort, gather, two `_grouped_mm` and sum. The
calls of a graph have routings of their own, so their weights are cold. On the CPU one token is
timed beside a tuned `linear` over as many bytes, both cold.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from report import Row, print_table

import infini.ops as ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of each shape (k, experts, inner, hidden), by tokens: the speed required, and the goal.
TARGETS = {
    (8, 128, 768, 2048): {1: (2.0, 2.8), 32: (1.2, 1.33), 4096: (1.6, 2.4)},
    (2, 8, 14336, 4096): {1: (1.35, 1.5), 32: (1.15, 1.24), 4096: (1.1, 1.3)},
}


def weights_of(count: int, inner: int, hidden: int) -> list[torch.Tensor]:
    shapes = ((count, 2 * inner, hidden), (count, hidden, inner))
    return [torch.empty(s, dtype=torch.bfloat16, device=DEVICE).normal_(0, 0.02) for s in shapes]


def calls_of(weights: list[torch.Tensor], tokens: int, k: int, count: int) -> list[tuple[Any, ...]]:
    x = torch.randn(tokens, weights[0].shape[2], device=DEVICE).bfloat16()
    routings = (torch.randn(tokens, len(weights[0]), device=DEVICE) for _ in range(count))
    return [(x, *weights, *ops.topk_softmax(r, None, None, True, topk=k)[:2]) for r in routings]


def gpu_rows() -> Iterator[Row]:
    from transformer import in_torch, over, replayed

    for (k, count, inner, hidden), targets in TARGETS.items():
        weights = weights_of(count, inner, hidden)
        for tokens, bars in targets.items():
            calls = calls_of(weights, tokens, k, {1: 32, 32: 8}.get(tokens, 2))
            theirs = [in_torch(ops.fused_experts, *call) for call in calls]
            torch.testing.assert_close(
                ops.fused_experts(*calls[0]), theirs[0](), atol=0.1, rtol=0.05
            )
            ours, baseline = replayed(over(ops.fused_experts, calls), theirs)
            slot = ops.explain(ops.fused_experts, *calls[0]).implementation_index
            label = f"{k} of {count} x {inner}, hidden {hidden}: {tokens} tokens"
            times = f"{ours * 1e6:.1f} us in slot {slot}", f"{baseline * 1e6:.1f} us"
            yield Row(label, *times, baseline / ours, *bars)


def cpu_rows() -> Iterator[Row]:
    k, count, inner, hidden = next(iter(TARGETS))
    weights = weights_of(count, inner, hidden)
    calls = calls_of(weights, 1, k, 40)
    dense = weights[0].view(-1, hidden).split(3 * k * inner)[:-1]
    samples: list[list[float]] = [[], []]
    for index, call in enumerate(calls):
        sides = (ops.fused_experts, call), (ops.linear, (call[0], dense[index % len(dense)]))
        for times, (operator, arguments) in zip(samples, sides, strict=True):
            started = time.perf_counter()
            operator(*arguments)  # type: ignore[operator]
            times.append(time.perf_counter() - started)
    ours, linear = (statistics.median(times[2:]) for times in samples)
    texts = (f"{seconds * 1e3:.2f} ms" for seconds in (ours, linear))
    yield Row(
        "one token, time over `linear`'s", next(texts), next(texts), ours / linear, 1.3, None, True
    )


if __name__ == "__main__":
    if DEVICE == "cpu":
        print_table("Experts on the CPU", list(cpu_rows()))
    else:
        print_table(f"Speed over torch: {torch.cuda.get_device_name()}", list(gpu_rows()))
