"""Sorts routes by expert and multiplies them, without waiting for a device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_indices
from infini.ops.declare._sizes import bucket

_MAX_GATHERED = 1 << 26  # Elements of weights at a time.


def require_routes(topk_ids: Tensor, expert_map: Tensor | None, *shape: int | str) -> None:
    require_indices("topk_ids", topk_ids, *(shape or ("tokens", "k")))
    if expert_map is not None:
        require_indices("expert_map", expert_map, "experts")


def experts_of(topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Tensor:
    """Of each route, or `count` if it has none."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        table = torch.cat([expert_map.long(), ids.new_full((1,), -1)])
        ids = table[ids.where((ids >= 0) & (ids < len(expert_map)), len(expert_map))]
    return ids.where((ids >= 0) & (ids < count), count)


class Sorted(NamedTuple):
    """Routes by expert, ascending within each. Those with none come last."""

    experts: Tensor
    routes: Tensor
    starts: Tensor  # Of each expert, and of those with none.

    @classmethod
    def of(cls, topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Sorted:
        experts, routes = experts_of(topk_ids, expert_map, count).sort(stable=True)
        every = torch.arange(count + 1, device=experts.device)
        return cls(experts, routes, torch.searchsorted(experts, every))

    def places(self) -> Tensor:
        """Where each route went."""
        order = torch.arange(len(self.routes), device=self.routes.device)
        return torch.empty_like(order).scatter_(0, self.routes, order)


def running_totals(counts: Tensor, multiple: int) -> Tensor:
    """From 0, with each count rounded up."""
    rounded = (counts + multiple - 1) // multiple * multiple
    return torch.cat([counts.new_zeros(1), rounded.cumsum(0)])


def group_starts(offs: Tensor, rows: int) -> Tensor:
    """Of each group that ends at `offs`, and of the rows after them."""
    starts = functional.pad(offs.long(), (1, 0))
    if type(offs) is Tensor:
        is_valid = (starts.diff() >= 0) & (offs <= rows)
        indexing.require(is_valid, f"`offs` must rise from 0 to at most {rows}")
    return starts.clamp(0, rows).cummax(0).values


def _blocks(starts: Tensor, rows: int, step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of about a group's share, `step` at a time: their rows, and their groups.

    A block is padded with the row after the last.
    """
    count, device = len(starts) - 1, starts.device
    size = bucket(-(-rows // count))
    firsts = running_totals(starts.diff(), size)
    blocks = torch.arange(min(rows, rows // size + count), device=device) * size
    groups = (torch.searchsorted(firsts, blocks, right=True) - 1).clamp(max=count - 1)
    places = (starts[groups] + blocks - firsts[groups])[:, None] + torch.arange(size, device=device)
    places = places.where(places < starts[groups + 1, None], rows)
    return zip(places.split(max(step, 1)), groups.split(max(step, 1)), strict=True)


def grouped_product(
    rows: Tensor,
    weights: Any,
    starts: Tensor,
    convert: Callable[[Tensor], Tensor],
    most_gathered: int = 0,
) -> Tensor:
    """`rows[starts[e] : starts[e + 1]] @ weights[e]`, and then zeros.

    Of `weights` it takes only the `shape`, and some experts at a time.
    """
    rows, (count, depth, width) = convert(rows), weights.shape
    if starts.is_cpu and type(starts) is Tensor:
        bounds = starts.tolist()
        parts = [
            rows[start:end] @ convert(weights[expert])
            for expert, (start, end) in enumerate(itertools.pairwise(bounds))
            if start < end
        ]
        return torch.cat([*parts, rows[bounds[-1] :, :0] @ rows.new_zeros(0, width)])
    out = rows.new_zeros(len(rows) + 1, width)  # The last row takes what is to be dropped.
    if len(rows) == 0 or count == 0:
        return out[:-1]
    step = (most_gathered or _MAX_GATHERED) // max(depth * width, 1)
    padded = functional.pad(rows, (0, 0, 0, 1))
    for some, chosen in _blocks(starts, len(rows), step):
        out[some.flatten()] = (padded[some] @ convert(weights[chosen])).flatten(0, 1)
    return out[:-1]


def grouped_outer_product(left: Tensor, right: Tensor, starts: Tensor) -> Tensor:
    """`left[rows].T @ right[rows]` for the rows from each of `starts` to the next."""
    out = left.new_zeros(len(starts) - 1, left.shape[1], right.shape[1])
    if starts.is_cpu:
        for product, (start, end) in zip(out, itertools.pairwise(starts.tolist()), strict=True):
            torch.mm(left[start:end].T, right[start:end], out=product)
    elif len(left) and out.numel():
        padded = [functional.pad(factor, (0, 0, 0, 1)) for factor in (left, right)]
        for some, groups in _blocks(starts, len(left), _MAX_GATHERED // out[0].numel()):
            out.index_add_(0, groups, padded[0][some].mT @ padded[1][some])
    return out


def random_ends(generator: torch.Generator, rows: int, count: int) -> Tensor:
    groups = random_routes(generator, rows, 1, count).flatten()
    return groups.bincount(minlength=count).cumsum(0)[:count]


def random_routes(generator: torch.Generator, tokens: int, k: int, count: int) -> Tensor:
    """Distinct for each token. Some draws are even, and in others a few experts get most."""
    options = {"generator": generator, "device": "cpu"}
    favour = torch.randn(max(count, 1), **options) * torch.rand((), **options) ** 2  # type: ignore[call-overload]
    noise = torch.rand(tokens, len(favour), **options).log_().neg_().log_()  # type: ignore[call-overload]
    ranked: Tensor = (noise - favour).argsort(1)
    return ranked[:, torch.arange(k, device="cpu") % len(favour)]


def random_map(size: int, count: int) -> Tensor:
    """Every other expert is on this rank, while there is room."""
    order = torch.arange(size, device="cpu")
    return (
        order.where(order < count, -1)
        if size <= count
        else (order // 2).where((order % 2 == 0) & (order < 2 * count), -1)
    )
