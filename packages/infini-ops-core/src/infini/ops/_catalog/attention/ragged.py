"""The attention that both FlashAttention forms compute, over sequences of uneven length.

Lengths on the CPU are read, so each sequence is computed at its own size. On other devices all are
padded to a bound that the host knows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infini.ops._catalog.common import indexing
from infini.ops.declare._dtypes import FP8

MAX_SCORES = 1 << 25  # Held at once.
_MAX_WINDOW = 1 << 31


class Pages(NamedTuple):
    """Where sequences lie in caches of `[blocks, block_size, heads, D]`.

    A dense or packed cache is the case of one block to a sequence.
    """

    keys: Tensor
    values: Tensor
    table: Tensor  # `[B, blocks of a sequence]`
    starts: Tensor  # `[B]`: the position of each sequence's first key.
    problem: str  # What a position outside them means.

    @property
    def capacity(self) -> int:
        return self.table.shape[1] * self.keys.shape[1] if len(self.keys) else 0

    def locate(self, rows: slice, positions: Tensor, used: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The block and offset of each position, and which are used and exist. The rest get 0."""
        found = used & (positions >= 0) & (positions < self.capacity)
        blocks = offsets = positions * found
        if self.capacity:
            size = self.keys.shape[1]
            blocks, offsets = self.table[rows].gather(1, offsets // size).long(), offsets % size
            found &= (blocks >= 0) & (blocks < len(self.keys))
        indexing.require(found | ~used, self.problem)
        return blocks * found, offsets, found

    def read(
        self, arguments: Any, rows: slice, column: Tensor, used: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Those keys and values of those sequences, and which are used and exist."""
        blocks, offsets, found = self.locate(rows, self.starts[rows, None] + column, used)
        k = _gathered(self.keys, (blocks, offsets), arguments.k_descale, rows, dtype)
        return k, _gathered(self.values, (blocks, offsets), arguments.v_descale, rows, dtype), found


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Zeros for a row that sees no key."""
    blind = (scores == -math.inf).all(-1, keepdim=True)
    if scores.requires_grad:  # Its NaNs would reach the gradient.
        return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return scores.softmax(-1).masked_fill_(blind, 0)


def window(arguments: Any) -> tuple[int, int]:
    left, right = (_MAX_WINDOW if n < 0 else min(n, _MAX_WINDOW) for n in arguments.window_size)
    return left, 0 if arguments.causal else right


def _used_keys(arguments: Any, column: Tensor, q_length: Tensor | int, k_length: Tensor) -> Tensor:
    return (column < k_length) & (column >= k_length - q_length - window(arguments)[0])


def require_keys(arguments: Any, pages: Pages, queries: int, k_lengths: Tensor) -> None:
    """Raises now what `attend` would, for a caller that first writes to the caches."""
    if indexing.is_readable(k_lengths) and len(k_lengths):
        column = torch.arange(max(int(k_lengths.max()), 0), device=k_lengths.device)
        used = _used_keys(arguments, column, queries, k_lengths[:, None])
        pages.locate(slice(None), pages.starts[:, None] + column, used)


def _groups(
    q_lengths: Tensor, k_lengths: Tensor, queries: int, keys: int, width: int
) -> Iterator[tuple[slice, int, int]]:
    """Sequences to compute together, and the most queries and keys in them."""
    if indexing.is_readable(k_lengths):
        for row, lengths in enumerate(zip(q_lengths.tolist(), k_lengths.tolist(), strict=True)):
            yield slice(row, row + 1), *lengths
    else:
        step = max(1, MAX_SCORES // max(1, keys * width))
        for row in range(0, len(k_lengths), step):
            yield slice(row, row + step), queries, keys


def _gathered(cache: Tensor, place: Any, descale: Any, rows: slice, dtype: torch.dtype) -> Tensor:
    """`[B, keys, kv_heads, D]`"""
    if cache.dtype not in FP8:
        return cache[place].to(dtype)
    stored = cache.view(torch.uint8)[place].view(cache.dtype).to(dtype)
    if descale is None:
        return stored
    scales: Tensor = torch.atleast_2d(descale).to(dtype)
    return stored * (scales[rows] if len(scales) > 1 else scales)[:, None, :, None]


def _in_tree(tree: Tensor, rows: slice, index: Tensor, nodes: Tensor) -> Tensor:
    """`nodes` is each key's place among the queries, and is negative for those before them."""
    tree = (tree[rows] if tree.dim() > 2 else tree.expand(len(nodes), -1, -1))[:, index]
    nodes = nodes[:, None].expand(-1, len(index), -1)
    return (nodes < 0) | tree.gather(2, nodes.clamp(0, tree.shape[2] - 1))


class Block(NamedTuple):
    """Some queries of some sequences, with all their keys."""

    rows: slice
    token: Tensor  # `[B, Q]`: each query's, or one past the last where there is none.
    ahead: Tensor  # `[B, Q, K]`: how far each key is past each query.
    scores: Tensor  # `[B, heads, Q, K]`, masked.
    k: Tensor  # `[B, kv_heads, D, K]`
    v: Tensor  # `[B, kv_heads, K, Dv]`
    used: Tensor  # `[B, K]`


def blocks(
    arguments: Any,
    q: Tensor,
    q_starts: Tensor,
    q_lengths: Tensor,
    pages: Pages,
    k_lengths: Tensor,
    bounds: tuple[int, int],
) -> Iterator[Block]:
    """For the wide `q` of `[tokens, heads, D]`. `bounds` are at least the longest lengths."""
    (tokens, heads, depth), device = q.shape, q.device
    kv_heads, tree = pages.values.shape[2], getattr(arguments, "tree_mask", None)
    left, right = window(arguments)
    bounds = min(bounds[0], tokens), min(bounds[1], pages.capacity)
    for rows, queries, keys in _groups(q_lengths, k_lengths, *bounds, kv_heads * depth):
        if queries <= 0 or keys <= 0 or heads == 0:
            continue
        q_length, k_length = q_lengths[rows, None], k_lengths[rows, None]
        column = torch.arange(keys, device=device)
        used = _used_keys(arguments, column, q_length, k_length)
        k, v, used = pages.read(arguments, rows, column, used, q.dtype)
        k, v = k.permute(0, 2, 3, 1), v.masked_fill_(~used[..., None, None], 0)
        step = max(1, MAX_SCORES // max(1, len(used) * heads * keys))
        for start in range(0, queries, step):
            index = torch.arange(start, min(start + step, queries), device=device)
            token = q_starts[rows, None] + index
            token = token.where((index < q_length) & (token >= 0) & (token < tokens), tokens)
            ahead = column - (index + k_length - q_length)[..., None]
            seen = used[:, None] & (ahead >= -left) & (ahead <= right)
            if tree is not None:
                seen &= _in_tree(tree, rows, index, column - (k_length - q_length))
            scores = _scores(arguments, q[token.clamp(max=tokens - 1)], k, ahead, rows)
            scores.masked_fill_(~seen[:, None], -math.inf)
            yield Block(rows, token, ahead, scores, k, v.transpose(1, 2), used)


def attend(
    arguments: Any, q: Tensor, q_starts: Tensor, q_lengths: Tensor, pages: Pages, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The result of those `blocks`, and its log-sum-exp by token and head."""
    (tokens, heads, _), width = q.shape, pages.values.shape[3]
    # The extra row takes the padding.
    out, lse = q.new_zeros(tokens + 1, heads, width), q.new_full((tokens + 1, heads), -math.inf)
    for _, token, _, scores, _, v, _ in blocks(arguments, q, q_starts, q_lengths, pages, *rest):
        weights = softmax_or_zeros(scores).reshape(*v.shape[:2], -1, v.shape[2])
        mixed = (weights @ v).reshape(*scores.shape[:3], width)
        out[token], lse[token] = mixed.transpose(1, 2), scores.logsumexp(-1).mT
    out, lse = out[:-1], lse[:-1]
    if arguments.sinks is not None:
        total = lse.logaddexp(arguments.sinks.to(lse.dtype))
        out, lse = out * (lse - total).exp().where(lse != -math.inf, 0)[..., None], total
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def scale_of(arguments: Any) -> Any:
    scale = arguments.softmax_scale
    return max(arguments.q.shape[-1], 1) ** -0.5 if scale is None else scale


def alibi(arguments: Any, ahead: Tensor, rows: slice, dtype: torch.dtype) -> Any:
    """What the scores lose by their distances."""
    if (slopes := arguments.alibi_slopes) is None:
        return 0
    slopes = slopes[rows] if slopes.dim() > 1 else slopes
    return slopes.to(dtype)[..., None, None] * ahead.abs()[:, None]


def _scores(arguments: Any, q: Tensor, k: Tensor, ahead: Tensor, rows: slice) -> Tensor:
    """`[B, heads, Q, K]`, from `[B, Q, heads, D]` and `[B, kv_heads, D, K]`."""
    (batch, queries, heads, depth), cap = q.shape, arguments.softcap
    grouped = q.transpose(1, 2).reshape(batch, k.shape[1], heads // k.shape[1] * queries, depth)
    scores = (grouped @ k).reshape(batch, heads, queries, -1)
    scores *= scale_of(arguments)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    if arguments.alibi_slopes is not None:
        scores -= alibi(arguments, ahead, rows, q.dtype)
    return scores


def distinct_blocks(generator: torch.Generator, table: Tensor, cache: Tensor) -> tuple[Tensor, int]:
    """A table to tune on, and how many positions each sequence has in it.

    Sequences get blocks of their own for as far as the cache allows, so that none finds its keys
    in the processor's cache.
    """
    batch, columns = table.shape
    each = min(columns, max(1, len(cache) // max(batch, 1)))
    blocks = indexing.shuffled(generator, max(len(cache), batch * each)) % max(len(cache), 1)
    filled = torch.zeros(table.shape, dtype=torch.int64, device="cpu")
    filled[:, :each] = blocks[: batch * each].reshape(batch, each)
    return filled, each * cache.shape[1] if len(cache) else 0
