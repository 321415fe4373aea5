"""Where each sequence of a recurrent operator has its tokens and its state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.deferred import jit
from infini.ops.plugin import Call

if TYPE_CHECKING:
    import triton.language as tl

_PLACES = ("cu_seqlens", "state_indices", "has_initial_state")


@jit
def sequence_at(
    number: tl.tensor,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    has_initial_state: tl.tensor,
    places: tl.tuple,
) -> tuple[tl.tensor, ...]:
    """Its batch, first token, end and state, and whether that state is read.

    Padding and what points outside have no tokens. See `placing` for `places`.
    """
    batch, first, end, slot = number, number * 0, number * 0 + places[1], number
    if cu_seqlens is not None:
        batch = number * 0
        first = tl.load(cu_seqlens + number * places[3]).to(tl.int64)
        end = tl.load(cu_seqlens + (number + 1) * places[3]).to(tl.int64)
    is_real = (first >= 0) & (first < end) & (end <= places[1])
    if state_indices is not None:
        slot = tl.load(state_indices + number * places[4]).to(tl.int64)
        is_real &= (slot >= 0) & (slot < places[2])
    is_read = is_real
    if has_initial_state is not None:
        is_read &= tl.load(has_initial_state + number * places[5]) != 0
    first = tl.minimum(tl.maximum(first, 0), places[1])
    return batch, first, tl.where(is_real, end, first), tl.where(is_real, slot, 0), is_read


@jit
def owned_tokens(
    number: tl.tensor, first: tl.tensor, cu_seqlens: tl.tensor, places: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Those whose outputs it writes: its own, and any that no sequence has beside them."""
    end = number * 0 + places[1]
    if cu_seqlens is not None:
        following = tl.load(cu_seqlens + (number + 1) * places[3]).to(tl.int64)
        end = tl.where(number + 1 < places[0], tl.minimum(following, end), end)
    return tl.where(number == 0, 0, first), end


def count_of(call: Call) -> int:
    return len(call["out"]) if call["cu_seqlens"] is None else len(call["cu_seqlens"]) - 1


def placing(call: Call, tensors: Sequence[str]) -> dict[str, Any]:
    """Those tensors with their strides, and all that `sequence_at` takes."""
    states = 0 if call["state"] is None else len(call["state"])
    steps = (0 if call[name] is None else call[name].stride(0) for name in _PLACES)
    given: dict[str, Any] = {name: name for name in (*tensors, *_PLACES)}
    for name in tensors:
        given[f"{name}_strides"] = None if call[name] is None else planning.strides_of(call[name])
    return given | {"places": (count_of(call), call["out"].shape[1], states, *steps)}


def declines(call: Call) -> str | None:
    is_empty = count_of(call) == 0 or (call["state"] is not None and call["state"].numel() == 0)
    return "it takes no empty input" if is_empty else None
