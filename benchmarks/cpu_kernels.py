"""The CPU kernels beside torch. Arguments name the tables to run.

Sides take turns, and each figure is the median of their ratios over the rounds. `linear` rotates
through weights that overflow the last-level cache, as a model's do, and is also run on one weight.
"""

from __future__ import annotations

import copy
import functools
import itertools
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from report import Row, print_table
from torch.nn import functional

import infini.ops as ops
from infini.ops._bench.declared import declared_cases
from infini.ops._bench.job import Tensors
from infini.ops._bench.measure import bound_to, eager_call
from infini.ops._bench.workloads import case_label, values_of
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Call

ROUNDS, ROUND_SECONDS = 41, 0.005
SHAPE = (512, 4096)
COLD_BYTES = 1 << 30
CPU = torch.device("cpu")
NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

Work = Callable[[], object]


def seconds(ours: Work, theirs: Work) -> tuple[float, float]:
    """Theirs is the median, and ours is that times the median ratio."""
    timers = [timeit.Timer(work) for work in (ours, theirs)]
    calls = int(1 + ROUND_SECONDS / max(min(timer.repeat(5, 1)) for timer in timers))
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(ROUNDS)]
    baseline = statistics.median(second for _, second in rounds)
    return baseline * statistics.median(first / second for first, second in rounds), baseline


def row(label: str, ours: Work, theirs: Work, *bars: float | None, is_gain: bool = False) -> Row:
    mine, baseline = seconds(ours, theirs)
    figure = baseline / mine if is_gain else mine / baseline
    required, goal = (*bars, None, None)[:2]
    times = (f"{value * 1e6:.2f} us" for value in (mine, baseline))
    return Row(label, next(times), next(times), figure, required, goal, not is_gain)


def _norm_and_activations(dtype: torch.dtype) -> Iterator[Row]:
    x, weight, name = torch.randn(SHAPE).to(dtype), torch.randn(SHAPE[1]).to(dtype), NAMES[dtype]
    out, half = torch.empty_like(x), x.new_empty(SHAPE[0], SHAPE[1] // 2)
    gate, value = x.chunk(2, -1)
    yield row(
        f"rms_norm {name}, time over a copy's",
        lambda: ops.rms_norm(x, weight, out=out),
        lambda: out.copy_(x),
        *(3, 1.3),
    )
    yield row(
        f"silu_and_mul {name}, speed over torch's",
        lambda: ops.silu_and_mul(x, out=half),
        lambda: torch.mul(functional.silu(gate), value, out=half),
        *(1.5, 3),
        is_gain=True,
    )
    label, eager = f"softmax {name}, speed over torch's", functools.partial(torch.softmax, x, -1)
    yield row(label, lambda: ops.softmax(x, out=out), eager, 1.5, 3, is_gain=True)


def kernel_rows() -> Iterator[Row]:
    a, b, out = (torch.randn(13, 4) for _ in range(3))
    ours, theirs = lambda: ops.add(a, b, out=out), lambda: torch.add(a, b, out=out)
    yield row("add [13, 4], time over torch's", ours, theirs, 0.85, 0.5)
    for dtype in NAMES:
        yield from _norm_and_activations(dtype)
    x, weight = torch.randn(1, 2048).bfloat16(), torch.randn(8192, 2048).bfloat16()
    for label, copies in (("cold", COLD_BYTES // weight.nbytes), ("one weight", 1)):
        weights = itertools.cycle([weight.clone() for _ in range(copies)])

        def multiply(function: Any, weights: Iterator[torch.Tensor] = weights) -> Work:
            return lambda: function(x, next(weights))

        label = f"linear bf16 1 x 8192 x 2048, {label}, speed over torch's"
        yield row(label, multiply(ops.linear), multiply(functional.linear), 1.25, is_gain=True)


def quantized_rows() -> Iterator[Row]:
    x, weight = torch.randn(1, 2048).bfloat16(), torch.randn(8192, 2048).bfloat16()
    plain = itertools.cycle([weight.clone() for _ in range(COLD_BYTES // weight.nbytes)])
    for scheme, bars in (("int4", (2, 3.2)), ("mxfp4", ()), ("int8", ()), ("fp8", ())):
        one = ops.quantize(weight, scheme)
        copies = itertools.cycle([copy.deepcopy(one) for _ in range(COLD_BYTES // one.nbytes)])

        def ours(copies: Iterator[ops.QuantizedWeight] = copies) -> object:
            return ops.quantized_linear(x, next(copies))

        yield row(scheme, ours, lambda: ops.linear(x, next(plain)), *bars, is_gain=True)


def _sampling_rows(dtype: torch.dtype) -> Iterator[Row]:
    logits = (3 * torch.randn(8, 151936)).to(dtype)

    def top_k() -> object:
        best, tokens = logits.topk(50)
        return tokens.gather(1, best.float().softmax(1).multinomial(1))

    def top_p() -> object:
        chances, tokens = logits.float().softmax(1).sort(descending=True)
        return tokens.gather(1, (chances * (chances.cumsum(1) - chances < 0.9)).multinomial(1))

    for label, theirs, limits, heat in (
        ("top-k 50 and top-p 0.9, over `topk`", top_k, (50, 0.9), 1),
        ("top-p 0.9, over `sort`", top_p, (0, 0.9), 1),
        (
            "no limit, over `multinomial`",
            lambda: logits.float().softmax(1).multinomial(1),
            (0, 1),
            1,
        ),
        ("greedy, over `argmax`", lambda: logits.argmax(1), (0, 1), 0),
    ):
        ours = functools.partial(ops.top_k_top_p_sampling_from_logits, temperature=heat)
        yield row(f"{NAMES[dtype]} {label}", functools.partial(ours, logits, *limits), theirs, 1.5)


def _varlen_rows(dtype: torch.dtype, batch: int, queries: int, keys: int) -> Iterator[Row]:
    q = torch.randn(batch, queries, 16, 64).to(dtype)
    k, v = torch.randn(2, batch, keys, 4, 64).to(dtype)
    steps, packed = torch.arange(batch + 1), [t.flatten(0, 1) for t in (q, k, v)]
    given = *packed, steps * queries, steps * keys, None, None, queries, keys
    ours: Any = functools.partial(ops.flash_attn_varlen_func, *given, causal=True)
    label = f"{NAMES[dtype]} varlen {batch} x {queries} on {keys}, over"
    if queries == 1:
        yield row(f"{label} kvcache", ours, lambda: ops.flash_attn_with_kvcache(q, k, v), 1.3)
        return
    heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    yield row(f"{label} SDPA", ours, functools.partial(attend, *heads, enable_gqa=True), 1.3)


def serving_rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        yield from _sampling_rows(dtype)
        for sizes in ((1, 1024, 1024), (8, 128, 128), (16, 1, 1024)):
            yield from _varlen_rows(dtype, *sizes)


def workload_rows() -> Iterator[Row]:
    """The figure is the tuned call's time over what it may take: torch's times 1.1, plus 1.5 us."""
    for case in declared_cases(list(DECLARATIONS.values()), CPU):
        call = Call(DECLARATIONS[case.operator], values_of(case, Tensors(CPU)), ops.Config())
        operator, eager = getattr(ops, case.operator), eager_call(call)
        if eager is None:
            continue
        mine, baseline = seconds(bound_to(call, operator), eager)
        index = bound_to(call, ops.explain, operator)().implementation_index
        times = f"{mine * 1e6:.1f} us in slot {index}", f"{baseline * 1e6:.1f} us"
        yield Row(case_label(case), *times, mine / (1.1 * baseline + 1.5e-6), 1, None, True)


def thread_rows() -> Iterator[Row]:
    """Where threads begin to pay. `add` costs 12 for each element."""
    threads = torch.get_num_threads()
    for power in range(12, 19):
        a, b, out = (torch.randn(1 << power) for _ in range(3))
        add, times = functools.partial(ops.add, a, b, out=out, implementation_index=0), []
        for count in (1, threads):
            torch.set_num_threads(count)
            times.append(seconds(add, add)[1])
        one, many = (f"{value * 1e6:.1f} us" for value in times)
        yield Row(f"add of {1 << power}", many, one, times[1] / times[0])


TABLES = {
    "kernels": (f"Tuned calls, at {list(SHAPE)} unless they say", kernel_rows),
    "quantized": ("Speed over our bf16 `linear`, 1 x 8192 x 2048, cold", quantized_rows),
    "serving": ("Time of sampling [8, 151936], and of attention with 16/4 heads", serving_rows),
    "workload": ("The built-in workload", workload_rows),
    "threads": ("Time on all threads, over that on one", thread_rows),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        title, rows = TABLES[name]
        print_table(f"{title}: {torch.get_num_threads()} threads", list(rows()))
