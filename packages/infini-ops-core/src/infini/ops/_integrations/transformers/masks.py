"""Reads an attention mask as the lengths and pages that kernels take.

The model still makes its own masks, so whatever it means by one is either kept exactly or not
recognised.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from infini.ops._integrations.steps.recording import unrecorded

T = TypeVar("T")
Window = tuple[int, int]

_readings: Any = WeakIdKeyDictionary()


def _once_per_pass(read: Callable[..., T]) -> Callable[..., T]:
    """Layers share a reading. One that comes again begins a new pass, and the mask may differ."""

    @functools.wraps(read)
    def shared(layer: object, mask: Tensor, *options: Any) -> T:
        known, key = _readings.setdefault(mask, {}), (read, *options)
        if key not in known or id(layer) in known[key][0]:
            known[key] = set(), read(mask, *options)
        layers, reading = known[key]
        layers.add(id(layer))
        return reading  # type: ignore[no-any-return]

    return shared


def _seen(mask: Tensor) -> Tensor | None:
    """`[B, queries, keys]`, unless it differs by head or adds to the scores."""
    if mask.dim() != 4 or mask.shape[1] != 1:
        return None
    if mask.dtype is torch.bool:
        return mask[:, 0]
    with unrecorded():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
    return mask[:, 0] == 0


class Pages(NamedTuple):
    """The keys that one query sees, each as a page of its own."""

    table: Tensor
    lengths: Tensor


@_once_per_pass
def pages_of(mask: Tensor, batch: int, pitch: int) -> Pages | None:
    """`pitch` is the number of pages from one sequence to the next."""
    if (seen := _seen(mask)) is None:
        return None
    ranks = seen[:, 0].expand(batch, -1).cumsum(-1, dtype=torch.int32)
    counting = functools.partial(torch.arange, dtype=torch.int32, device=mask.device)
    wanted = counting(1, ranks.shape[1] + 1).repeat(batch, 1)
    table = torch.searchsorted(ranks, wanted, out_int32=True)
    return Pages(table if batch == 1 else table + counting(batch)[:, None] * pitch, ranks[:, -1])


class Sequences(NamedTuple):
    """A padded batch, end to end. The padding among the keys is sequences with no query."""

    query_offsets: Tensor
    key_offsets: Tensor
    window: Window
    blind: Tensor | None = None  # The queries that see no key, if the mask is one to add.


@_once_per_pass
def sequences_of(mask: Tensor, batch: int, windows: tuple[Window, ...]) -> Sequences | None:
    """With the first of `windows` that gives exactly this mask. It waits for the device."""
    if (seen := _seen(mask)) is None:
        return None
    seen = seen.expand(batch, -1, -1)
    _, queries, keys = seen.shape
    counting = functools.partial(torch.arange, dtype=torch.int32, device=mask.device)
    columns, is_used = counting(keys), seen.any(1, keepdim=True)
    ends = (is_used * (columns + 1)).amax(2, keepdim=True)
    starts = ends - is_used.sum(2, keepdim=True, dtype=torch.int32)
    is_inside = (columns >= starts) & (columns < ends)
    diagonal = ends - queries + counting(queries)[:, None]
    for left, right in windows:
        expected = is_inside if left < 0 else is_inside & (columns >= diagonal - left)
        expected = expected if right < 0 else expected & (columns <= diagonal + right)
        if seen.equal(expected.expand_as(seen)):
            bounds = (torch.cat((starts, ends), 1)[..., 0] + counting(batch)[:, None] * keys).view(
                -1
            )
            return Sequences(
                counting(2 * batch + 1) // 2 * queries,
                torch.cat((bounds.new_zeros(1), bounds)),
                (left, right),
                None if mask.dtype is torch.bool else ~seen.any(2),
            )
    return None
