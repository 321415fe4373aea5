"""Attention and sampling on what a server sends: bf16, tuned, and replayed from graphs.

They are beside the best of FlashInfer's backends, whose `plan` is not timed. It needs
`flashinfer-python`. Pages are shuffled, and caches are in a rotation that overflows the L2 cache.
Arguments name the tables to run.
"""

from __future__ import annotations

import functools
import importlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from host_time import randn
from report import Row, print_table
from torch import Tensor
from torch.nn import functional
from transformer import COLD_BYTES, TRITON, Work, over, replayed

import infini.ops as ops

LATENTS, ROTATED, LATENT_SCALE = 512, 64, 0.1147
VOCABULARY = 151936
CALLS = 6


class Batch(NamedTuple):
    label: str
    queries: Sequence[int]
    keys: Sequence[int]
    bars: tuple[float, ...] = ()
    heads: tuple[int, int] = (32, 8)
    depth: int = 128
    page: int = 16
    is_packed: bool = True


def decodes(label: str, keys: Sequence[int], *bars: float, queries: int = 1, **shape: Any) -> Batch:
    return Batch(label, [queries] * len(keys), keys, bars, is_packed=False, **shape)


def between(least: int, most: int, count: int) -> list[int]:
    return random.Random(0).choices(range(least, most + 1), k=count)


EVEN, LONG = decodes("decode 32 x 4096", [4096] * 32), decodes("decode 1 x 32768", [32768])
BATCHES = (
    EVEN,
    decodes("decode 256 x 300", [300] * 256),
    decodes("decode 1 x 700", [700]),
    decodes("decode 1 x 65536, heads 28/4", [65536], heads=(28, 4)),
    decodes("decode 64 x 4096, heads 8/1", [4096] * 64, heads=(8, 1)),
    decodes("decode, 63 short and one of 60000", [*between(200, 2500, 63), 60000], 3.2, 4),
    decodes("decode 32 x 4096, 5 queries", [4096] * 32, 1.05, 1.25, queries=5, heads=(32, 4)),
    decodes("decode 16 x 2048, 32 heads of 96", [2048] * 16, heads=(32, 32), depth=96),
    Batch("prefill 4 x 4096", [4096] * 4, [4096] * 4),
    Batch("prefill 1 x 16384", [16384], [16384], (1, 1.15)),
    Batch("prefill, 64 of 30 to 800", between(30, 800, 64), between(30, 800, 64)),
    Batch("a chunk of 512 on 32768", [512], [32768]),
    Batch("a chunk of 48 on 32768", [48], [32768], (1, 1.5)),
    Batch("a chunk of 1024 among 96 decodes", [1024, *[1] * 96], [3000] * 97, (1.05, 1.2)),
    Batch("96 decodes through varlen", [1] * 96, [3000] * 96, (1, 1.04)),
)


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def offsets(counts: Sequence[int]) -> Tensor:
    return integers([0, *counts]).cumsum(0).int()


class Paged:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.counts = batch, [-(-keys // batch.page) for keys in batch.keys]
        self.pages = torch.randperm(sum(self.counts), device="cuda").int()
        self.q = randn(sum(batch.queries), batch.heads[0], batch.depth)
        shape = (len(self.pages), batch.page, batch.heads[1], batch.depth)
        sides = 1 if batch.depth == LATENTS + ROTATED else 2
        copies = min(1 + COLD_BYTES // (2 * sides * torch.Size(shape).numel()), 8 * CALLS)
        caches = [randn(sides, *shape) for _ in range(copies)]
        self.caches = [(c[0], c[-1, ..., :LATENTS]) for c in caches] * -(-CALLS // copies)

    def ours(self, dtype: torch.dtype = torch.bfloat16, **options: Any) -> list[Work]:
        batch, lengths = self.batch, integers(self.batch.keys)
        table = torch.nn.utils.rnn.pad_sequence([*self.pages.split(self.counts)], batch_first=True)
        options |= {"block_table": table, "causal": True}
        q = self.q if batch.is_packed else self.q.unflatten(0, (len(lengths), -1))
        sets = [(q, k.to(dtype), v.to(dtype)) for k, v in self.caches]
        if not batch.is_packed:
            return over(ops.flash_attn_with_kvcache, sets, cache_seqlens=lengths, **options)
        options |= {"cu_seqlens_q": offsets(batch.queries), "cu_seqlens_k": offsets(batch.keys)}
        options |= {"max_seqlen_q": max(batch.queries), "max_seqlen_k": max(batch.keys)}
        return over(ops.flash_attn_varlen_func, sets, **options)

    def _planned(self, wrapper: Any, backend: str, *sizes: Any, **options: Any) -> Any:
        planned = wrapper(self.q.new_zeros(1 << 29, dtype=torch.uint8), backend=backend)
        planned.plan(
            offsets(self.batch.queries), offsets(self.counts), self.pages, *sizes, **options
        )
        return planned

    def theirs(self, backend: str) -> list[Work]:
        batch, peer = self.batch, importlib.import_module("flashinfer")
        in_last = integers([(keys - 1) % batch.page + 1 for keys in batch.keys])
        sizes = in_last, *batch.heads, batch.depth, batch.page
        wrapper = peer.BatchPrefillWithPagedKVCacheWrapper
        options = {"causal": max(batch.queries) > 1, "q_data_type": self.q.dtype}
        run = self._planned(wrapper, backend, *sizes, **options).run
        return over(run, [(self.q, caches) for caches in self.caches])

    def their_latents(self) -> list[Work]:
        batch, peer = self.batch, importlib.import_module("flashinfer.mla")
        sizes = integers(batch.keys), batch.heads[0], LATENTS, ROTATED, batch.page
        rest = False, LATENT_SCALE, self.q.dtype, self.q.dtype
        run = self._planned(peer.BatchMLAPagedAttentionWrapper, "fa3", *sizes, *rest).run
        q = self.q.split(LATENTS, 2)
        return over(run, [(*q, *keys[:, :, 0].split(LATENTS, 2)) for keys, _ in self.caches])


def compared(label: str, bars: Any, *sides: list[Work], agree: bool = True) -> Row:
    """The first side is ours."""
    results: list[Any] = [side[0]() for side in sides]
    for other in results[1:] if agree else ():
        distance = (results[0].flatten() - other.flatten()).float().norm() / other.float().norm()
        assert distance < 0.02, f"{label}: the results differ by {distance:.2f}"
    ours, *others = replayed(*sides)
    times = ", ".join(f"{time * 1e6:.1f}" for time in others)
    return Row(label, f"{ours * 1e6:.1f} us", times, min(others, default=0) / ours, *bars)


def attention_rows() -> Iterator[Row]:
    for batch in BATCHES:
        paged, backends = Paged(batch), ["fa2", "fa3"][: 1 + (max(batch.queries) > 1)]
        rivals = [*map(paged.theirs, backends)] if batch.depth == 128 else []
        yield compared(batch.label, batch.bars, paged.ours(), *rivals)


def latent_rows() -> Iterator[Row]:
    for keys, heads, bars in (
        ([4096] * 48, 16, (1.2, 1.45)),
        ([4096] * 48, 128, (1, 1.3)),
        ([2048], 16, ()),
    ):
        label = f"latent decode {len(keys)} x {keys[0]}, {heads} heads"
        paged = Paged(decodes(label, keys, heads=(heads, 1), depth=LATENTS + ROTATED, page=64))
        yield compared(label, bars, paged.ours(softmax_scale=LATENT_SCALE), paged.their_latents())


def own_rows() -> Iterator[Row]:
    even, long = Paged(EVEN), Paged(LONG)
    fp8, in_slot_0 = even.ours(torch.float8_e4m3fn), ops.Config(implementation_index=0)
    yield compared(f"{EVEN.label}, fp8 over bf16", (1.6, 1.9), fp8, even.ours(), agree=False)
    sides = long.ours(config=TRITON), long.ours(config=in_slot_0)
    yield compared(f"{LONG.label}, slot 10 over slot 0", (0.75, 0.95), *sides)


def dense_rows() -> Iterator[Row]:
    for shape, is_padded in (
        ((32, 12, 512, 64), False),
        ((32, 12, 512, 64), True),
        ((4, 16, 1024, 80), False),
        ((1, 24, 4608, 128), False),
    ):
        batch, _, tokens, _ = shape
        lengths = integers(between(tokens // 2, tokens, batch)).view(-1, 1, 1, 1)
        mask = torch.arange(tokens, device="cuda") < lengths if is_padded else None
        sets = [tuple(randn(3, *shape)) for _ in range(CALLS)]
        sides = (
            over(side.scaled_dot_product_attention, sets, attn_mask=mask)
            for side in (ops, functional)
        )
        yield compared(f"{list(shape)}{', with key padding' * is_padded}", (0.98, 1.1), *sides)


def sampling_rows() -> Iterator[Row]:
    peer = importlib.import_module("flashinfer.sampling")

    def their_top_p(logits: Tensor) -> Any:
        return peer.top_p_sampling_from_probs(peer.softmax(logits), 0.9, seed=1, offset=0)

    def their_top_k(logits: Tensor) -> Any:
        return peer.top_k_top_p_sampling_from_logits(logits, 50, 0.9, seed=1, offset=0)

    for top_k, theirs in ((50, their_top_k), (0, their_top_p)):
        ours = functools.partial(ops.top_k_top_p_sampling_from_logits, top_k=top_k, top_p=0.9)
        for batch in (1, 32, 256):
            sets = [(randn(batch, VOCABULARY).float(),) for _ in range(CALLS)]
            label, bars = f"top-k {top_k}, top-p 0.9, batch {batch}", (1.1, 2)
            sides = over(ours, sets, seed=1), over(theirs, sets)
            yield compared(label, bars * ((top_k, batch) == (0, 256)), *sides, agree=False)


TABLES = {
    "attention": ("Speed over FlashInfer, by default at 32/8 heads of 128", attention_rows),
    "latents": ("Speed over FlashInfer", latent_rows),
    "own": ("Speed over our other kernels", own_rows),
    "dense": ("Speed over torch's `scaled_dot_product_attention`", dense_rows),
    "sampling": (f"Speed over FlashInfer, on {VOCABULARY} logits in fp32", sampling_rows),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        title, table = TABLES[name]
        print_table(f"{title}: {torch.cuda.get_device_name()}", list(table()))
