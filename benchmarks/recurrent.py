"""`gated_delta_rule` with 32 heads of 128 in bf16, tuned and replayed from a graph.

It is beside fla, and needs `fla-core`. Both normalise the keys and queries, and read and write the
state. The calls of a graph have states of their own, so those are cold.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from host_time import randn
from report import Row, print_table
from transformer import COLD_BYTES, over, replayed

import infini.ops as ops

HEADS, SIZE = 32, 128
# By batch and tokens: the speed required, and the goal.
TARGETS = {(1, 1): (1.0, 1.5), (96, 1): (1.0, 1.07), (2, 6144): (1.3, 3.0)}


def calls_of(batch: int, tokens: int) -> list[tuple[Any, ...]]:
    q, k, v = (randn(batch, tokens, HEADS, SIZE) for _ in range(3))
    g, beta = -randn(batch, tokens, HEADS).float().abs() / 8, randn(batch, tokens, HEADS).sigmoid()
    state = randn(batch, HEADS, SIZE, SIZE).float()
    count = max(2, COLD_BYTES // (state.nbytes + 3 * v.nbytes))
    return [(q, k, v, g, beta, state.clone()) for _ in range(count)]


def in_fla(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    fla = importlib.import_module("fla.ops.gated_delta_rule")
    rule = fla.fused_recurrent_gated_delta_rule if q.shape[1] == 1 else fla.chunk_gated_delta_rule
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(q, k, v, g=g, beta=beta, initial_state=state, **options)


def rows() -> Iterator[Row]:
    rule = functools.partial(ops.gated_delta_rule, use_qk_l2norm=True)
    for (batch, tokens), bars in TARGETS.items():
        calls = calls_of(batch, tokens)
        expected = in_fla(*calls[0])
        torch.testing.assert_close((rule(*calls[0]), calls[0][5]), expected, atol=0.03, rtol=0.03)
        ours, theirs = replayed(over(rule, calls), over(in_fla, calls))
        slot = ops.explain(ops.gated_delta_rule, *calls[0], use_qk_l2norm=True).implementation_index
        times = f"{ours * 1e6:.1f} us in slot {slot}", f"{theirs * 1e6:.1f} us"
        yield Row(f"{batch} x {tokens} tokens", *times, theirs / ours, *bars)


if __name__ == "__main__":
    print_table(f"Speed over fla: {torch.cuda.get_device_name()}", list(rows()))
