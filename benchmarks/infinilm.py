"""`paged_attention_infinilm` beside our own decode, by the method of `serving.py`.

Each has a cache in its own layout. It gets int64 indices, and ours int32.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from host_time import microseconds
from report import Row, print_table
from serving import EVEN, LONG, Batch, Paged, compared, decodes
from throughput import seconds
from transformer import Work, over

import infini.ops as ops

REQUIRED = 0.91
SHORT = decodes("decode 1 x 700", [700])


def sides(batch: Batch) -> tuple[list[Work], list[Work]]:
    paged = Paged(batch)
    table, lengths = paged.pages.view(len(batch.keys), -1).long(), torch.tensor(batch.keys).cuda()
    heads_first = functools.cache(lambda cache: cache.transpose(1, 2).contiguous())
    q, out = paged.q, torch.empty_like(paged.q)
    sets = [
        (q, *map(heads_first, caches), table, lengths, None, None, out) for caches in paged.caches
    ]
    own = paged.ours(out=torch.empty_like(q).unsqueeze(1))
    return over(ops.paged_attention_infinilm, sets), own


def in_turn(side: list[Work]) -> None:
    for work in side:
        work()


def rows() -> Iterator[Row]:
    for batch in (EVEN, LONG, decodes("decode 256 x 300", [300] * 256), SHORT):
        yield compared(batch.label, (REQUIRED,), *sides(batch))
    both = sides(EVEN)
    times = seconds(*(functools.partial(in_turn, side) for side in both), calls=2)
    theirs, ours = (f"{time / len(both[0]) * 1e6:.1f} us" for time in times)
    yield Row(f"{EVEN.label}, with no graph", theirs, ours, times[1] / times[0], REQUIRED)
    names: dict[str, Any] = {f"side{i}": side[0] for i, side in enumerate(sides(SHORT))}
    adapted, own = microseconds(("side0()", "side1()"), names, 1)
    yield Row(f"{SHORT.label}, host time", f"{adapted:.1f} us", f"{own:.1f} us", own / adapted)


if __name__ == "__main__":
    print_table(f"Speed over `flash_attn_with_kvcache`: {torch.cuda.get_device_name()}", [*rows()])
