"""The transformer operators, tuned, beside eager torch, `torch.compile` and cuDNN.

Data is random bf16. Bandwidth is timed as in `throughput.py`. Products and attention are replayed
from CUDA graphs, with operands in a rotation that overflows the L2 cache, and a pause before each
sample to keep the card under its power limit. Arguments name the tables to run.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from host_time import randn
from report import Row, print_table
from throughput import ROWS, WIDTH, seconds, slot_of
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import infini.ops as ops
from infini.ops._bench.measure import eager_call
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from infini.ops.plugin import Call

HEADS, KV_HEADS, DEPTH, BLOCK = 32, 8, 128, 16
COLD_BYTES = 300 << 20
PAUSE = 0.01
LLAMA_SHAPES = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096))
TRITON = ops.Config(implementation_index=10, strict=True)

Work = Callable[[], object]
# A label, an operator, its arguments, and the bytes that it must move.
MemoryCase = tuple[str, Any, tuple[Any, ...], int]


def in_torch(operator: Any, *arguments: Any) -> Work:
    """What `infini-ops bench` compares this call with."""
    declaration = DECLARATIONS[operator.__name__]
    run = eager_call(Call(declaration, bind(declaration, arguments, {}), ops.Config()))
    assert run is not None
    return run


def memory_cases() -> Iterator[MemoryCase]:
    a, b, out, total = (randn(ROWS, WIDTH) for _ in range(4))
    size, weight = a.nbytes, randn(WIDTH)
    for name in ("relu", "sigmoid", "silu"):
        yield name, getattr(ops, name), (a, out), 2 * size
    for kind in ("none", "tanh"):
        yield f"gelu, {kind}", ops.gelu, (a, kind, out), 2 * size
    yield "swiglu", ops.swiglu, (a, b, out), 3 * size
    yield "rms_norm", ops.rms_norm, (a, weight, 1e-6, out), 2 * size
    yield "add_rms_norm", ops.add_rms_norm, (a, b, weight, 1e-6, out, total), 4 * size
    yield "fused_add_rms_norm", ops.fused_add_rms_norm, (out, total, weight, 1e-6), 4 * size
    yield "softmax", ops.softmax, (a, -1, None, out), 2 * size
    yield "scaled_softmax", ops.scaled_softmax, (a, 0.5, out), 2 * size
    squares = tuple(t.view(-1, WIDTH, WIDTH) for t in (a, out))
    yield "causal_softmax (half is read)", ops.causal_softmax, squares, size * 3 // 2
    wide = randn(2048, 131072)
    arguments = (wide, -1, None, torch.empty_like(wide))
    yield "softmax, [2048, 131072]", ops.softmax, arguments, 2 * wide.nbytes

    order = torch.randperm(ROWS, device="cuda")
    yield "embedding", ops.embedding, (order, a, out), 2 * size
    angles, key = randn(ROWS, DEPTH // 2), randn(ROWS, KV_HEADS * DEPTH)
    cache = torch.cat([angles.cos(), angles.sin()], 1)
    turn, moved = (order, b, key, cache, DEPTH, True), 2 * (size + key.nbytes) + cache.nbytes
    yield "rotary_embedding", ops.rotary_embedding, turn, moved
    rows = [t.view(-1, KV_HEADS, DEPTH) for t in (a, b)]
    caches = [t.view(-1, BLOCK, KV_HEADS, DEPTH) for t in (out, total)]
    write = (*rows, torch.randperm(len(rows[0]), device="cuda"), None, None, "auto", *caches)
    yield "KV write", ops.reshape_and_cache_flash, write, 4 * size


def memory_rows() -> Iterator[Row]:
    source, target = randn(ROWS, WIDTH), randn(ROWS, WIDTH)
    for label, operator, arguments, moved in memory_cases():
        torch.compiler.reset()
        ours_call, formula = functools.partial(operator, *arguments), in_torch(operator, *arguments)
        sides: dict[str, Work] = {
            "ours": ours_call,
            "eager": formula,
            "compiled": torch.compile(formula),
        }
        if 10 in ops.explain(operator, *arguments).timings:
            sides["slot 10"] = functools.partial(ours_call, config=TRITON)
        copy, *times = seconds(lambda: target.copy_(source), *sides.values())
        ceiling = 2 * source.nbytes / copy
        ours, *others = (moved / time / ceiling for time in times)
        rivals = ", ".join(f"{n} {r:.2f}" for n, r in zip(list(sides)[1:], others, strict=True))
        bars = (0.65, 0.97) if "131072" in label else (0.92, 1.0)
        detail = f"{ours * ceiling / 1e12:.2f} TB/s in {slot_of(operator, *arguments)}"
        yield Row(label, detail, rivals, ours, *bars)


def replayed(*sides: Sequence[Work]) -> list[float]:
    """Seconds for one piece of each side's work."""
    graphs = [torch.cuda.CUDAGraph() for _ in sides]
    for graph, side in zip(graphs, sides, strict=True):
        side[0]()
        with torch.cuda.graph(graph):
            for work in side:
                work()
    times = seconds(*(graph.replay for graph in graphs), calls=1, pause=PAUSE)
    return [time / len(side) for time, side in zip(times, sides, strict=True)]


def over(
    function: Callable[..., object], sets: Sequence[tuple[Any, ...]], **options: Any
) -> list[Work]:
    return [functools.partial(function, *arguments, **options) for arguments in sets]


def linear_cases() -> Iterator[tuple[tuple[int, int, int], list[tuple[Any, ...]]]]:
    for n, k in LLAMA_SHAPES:
        weights = [randn(n, k) for _ in range(1 + COLD_BYTES // (2 * n * k))]
        for m in (1, 4, 16, 128, 4096):
            x = randn(m, k)
            yield (m, n, k), [(x, weight) for weight in weights] * (4 if m <= 128 else 1)


def linear_rows() -> Iterator[Row]:
    for (m, n, k), sets in linear_cases():
        ours, theirs = replayed(over(ops.linear, sets), over(functional.linear, sets))
        rate = (
            f"{2 * n * k / ours / 1e12:.2f} TB/s"
            if m <= 16
            else f"{2 * m * n * k / ours / 1e12:.0f} TFLOP/s"
        )
        bars = (1.18, 1.3) if (m, n, k) == (1, 4096, 4096) else (0.97, None)
        detail = f"{ours * 1e6:.1f} us, {rate} in {slot_of(ops.linear, *sets[0])}"
        yield Row(f"linear {m} x {n} x {k}", detail, f"{theirs * 1e6:.1f} us", theirs / ours, *bars)


def dense(backend: SDPBackend, is_causal: bool) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=is_causal, enable_gqa=True
            )

    return attend


def decode_case(batch: int, tokens: int) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """Arguments for us, with the blocks shuffled, and for torch."""
    q, blocks = randn(batch, 1, HEADS, DEPTH), batch * tokens // BLOCK
    table = torch.randperm(blocks, device="cuda").int().view(batch, -1)
    rest = (*[None] * 4, table.new_full((batch,), tokens), None, None, table)
    caches = [randn(2, blocks, BLOCK, KV_HEADS, DEPTH) for _ in range(3)] * 4
    return [(q, *cache, *rest) for cache in caches], [
        (q.transpose(1, 2), *cache.view(2, batch, KV_HEADS, tokens, DEPTH)) for cache in caches
    ]


def prefill_case(batch: int, tokens: int) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    packed = [randn(batch * tokens, heads, DEPTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * tokens
    theirs = tuple(t.view(batch, -1, tokens, DEPTH) for t in packed)
    return [(*packed, offsets, offsets, None, None, tokens, tokens, 0, None, True)] * 2, [
        theirs
    ] * 2


def attention_rows() -> Iterator[Row]:
    operator: Any
    for batch, tokens, bars in (
        (32, 4096, (0.95, 1.05)),
        (1, 32768, (1.0, 1.25)),
        (4, 4096, (0.85, 1.2)),
    ):
        if is_prefill := batch == 4:
            label, operator, case = "causal prefill", ops.flash_attn_varlen_func, prefill_case
            work, unit = 2 * batch * HEADS * tokens**2 * DEPTH, "TFLOP/s"
        else:
            label, operator, case = "paged decode", ops.flash_attn_with_kvcache, decode_case
            work, unit = 4 * batch * tokens * KV_HEADS * DEPTH, "TB/s"
        sets, dense_sets = case(batch, tokens)
        ours, jit, cudnn, flash = (
            work / time / 1e12
            for time in replayed(
                over(operator, sets),
                over(operator, sets, config=TRITON),
                over(dense(SDPBackend.CUDNN_ATTENTION, is_prefill), dense_sets),
                over(dense(SDPBackend.FLASH_ATTENTION, is_prefill), dense_sets),
            )
        )
        detail = f"{ours:.3g} {unit} in {slot_of(operator, *sets[0])}"
        rivals = f"cuDNN {cudnn:.3g}, flash {flash:.3g}, slot 10 {jit:.3g}"
        yield Row(f"{label}, {batch} x {tokens}", detail, rivals, ours / cudnn, *bars)


def sampling_rows() -> Iterator[Row]:
    sample, logits = ops.top_k_top_p_sampling_from_logits, randn(32, 128256)
    # Inductor 2.11 fails to compile the running sum over a whole vocabulary.
    for top_k, seed, compiles in ((50, 1, True), (50, None, False), (logits.shape[1], 1, False)):
        sides = {"eager": in_torch(sample, logits, top_k, 0.9)}
        if compiles:
            sides["compiled"] = torch.compile(sides["eager"])
        ours_call = functools.partial(sample, logits, top_k, 0.9, seed=seed)
        ours, *rivals = seconds(ours_call, *sides.values())
        theirs = ", ".join(f"{n} {t * 1e6:.0f} us" for n, t in zip(sides, rivals, strict=True))
        label = f"sampling, top-k {top_k}, top-p 0.9, seed {seed}"
        yield Row(label, f"{ours * 1e6:.1f} us", theirs, rivals[0] / ours, 4, 10)


TABLES = {
    "memory": (f"Bandwidth over a copy's, at [{ROWS}, {WIDTH}]", memory_rows),
    "linear": ("Speed over `F.linear`, at Llama-3-8B's shapes", linear_rows),
    "attention": (f"Speed over dense cuDNN, {HEADS}/{KV_HEADS} heads of {DEPTH}", attention_rows),
    "sampling": ("Speed over torch's sort and multinomial, at [32, 128256]", sampling_rows),
}


def main() -> None:
    for name in sys.argv[1:] or TABLES:
        title, rows = TABLES[name]
        print_table(
            f"{title}: {torch.cuda.get_device_name()}, torch {torch.__version__}", list(rows())
        )


if __name__ == "__main__":
    main()
