"""A row's cross entropy in one pass over it, and its gradient in a second."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import LOWEST, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

_MAX_CLASSES = 1 << 30
_TENSORS = ("logits", "target", "grad", "weight", "losses", "logits_grad")


@jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        logits = softcap - 2 * softcap / (tl.exp(2 * logits / softcap) + 1)
    return logits


@jit
def _weights(weight: tl.tensor, strides: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    found = tl.where(mask, 1.0, 0.0)
    if weight is not None:
        found = widen(tl.load(weight + column * strides[0], mask, 0.0))
    return found


@jit
def cross_entropy(
    logits: tl.tensor,
    target: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    losses: tl.tensor,
    logits_grad: tl.tensor,
    ignored: tl.tensor,
    smoothing: tl.tensor,
    cap: tl.tensor,
    classes: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    grad_strides: tl.tuple,
    weight_strides: tl.tuple,
    losses_strides: tl.tuple,
    logits_grad_strides: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    logits += row * logits_strides[1]
    right = tl.load(target + row * target_strides[0]).to(tl.int64)
    counts, is_known = right != ignored, (right >= 0) & (right < classes)
    own = tl.where(is_known, _weights(weight, weight_strides, right, is_known), float("nan"))
    at_target = _capped(widen(tl.load(logits + right * logits_strides[0], is_known, 0.0)), cap)
    peak, mass = tl.full((), LOWEST, tl.float32), tl.zeros((BLOCK_SIZE,), tl.float32)
    spread, weighted = tl.zeros_like(mass), tl.zeros_like(mass)
    # Columns are compared in 32 bits, since this is near the limit of arithmetic too.
    count, chosen = classes.to(tl.int32), right.to(tl.int32)
    read = tl.where(counts, count, 0)
    for first in range(0, read, BLOCK_SIZE):
        column = first + lane
        mask, places = column < count, logits + column.to(tl.int64) * logits_strides[0]
        values = _capped(widen(tl.load(places, mask, 0.0, eviction_policy="evict_last")), cap)
        if smoothing is not None:
            shares = _weights(weight, weight_strides, column, mask) * (smoothing / classes)
            spread += shares
            weighted += shares * (at_target - values)
        values = tl.where(mask, values, float("-inf"))
        higher = tl.maximum(peak, tl.max(values))
        mass, peak = mass * tl.exp(peak - higher) + tl.exp(values - higher), higher
    log_mass = tl.log(tl.sum(mass))
    if smoothing is not None:
        own *= 1 - smoothing
    whole = own + tl.sum(spread)
    loss = whole * (peak - at_target + log_mass) + tl.sum(weighted)
    tl.store(losses + row * losses_strides[0], tl.where(counts, loss, 0.0))
    if grad is not None:
        factor = widen(tl.load(grad + row * grad_strides[0]))
        logits_grad += row * logits_grad_strides[1]
        blocks = tl.cdiv(count, BLOCK_SIZE)
        for done in range(blocks):  # From the end, which is likeliest to be in the cache.
            column = (blocks - 1 - done) * BLOCK_SIZE + lane
            mask, places = column < count, logits + column.to(tl.int64) * logits_strides[0]
            values = widen(tl.load(places, column < read, 0.0, eviction_policy="evict_first"))
            values = _capped(values, cap)
            slopes = whole * tl.exp(values - peak - log_mass) - tl.where(column == chosen, own, 0.0)
            if smoothing is not None:
                slopes -= _weights(weight, weight_strides, column, mask) * (smoothing / classes)
            if cap is not None:
                slopes *= 1 - (values / cap) * (values / cap)
            tl.debug_barrier()  # In place, every thread's load must come before any store.
            targets = logits_grad + column.to(tl.int64) * logits_grad_strides[0]
            store(targets, tl.where(counts, slopes * factor, 0.0), mask)


def _launch(call: Call, BLOCK_SIZE: int) -> Launch:
    rows, classes = call["logits"].shape
    given: dict[str, Any] = {name: name for name in _TENSORS}
    for name in _TENSORS:
        given[f"{name}_strides"] = None if call[name] is None else planning.strides_of(call[name])
    return Launch(
        (rows,),
        **given,
        ignored=call["ignore_index"],
        smoothing=float(call["label_smoothing"]) or None,
        cap=float(call["softcap"]) or None,
        classes=planning.multiple(classes, planning.lanes(call["logits"])),
    )


def _options(*sizes: int) -> planning.Variants:
    def options(call: Call) -> list[Options]:
        blocks = dict.fromkeys(min(size, bucket(call["logits"].shape[1])) for size in sizes)
        return [Options(max(1, size // 512), None, {"BLOCK_SIZE": size}) for size in blocks]

    return options


def _declines(call: Call) -> str | None:
    if call["logits"].shape[1] > _MAX_CLASSES:
        return f"it takes up to {_MAX_CLASSES} classes"
    return planning.declines_dtypes(call, "logits", "grad", "weight")


IMPLEMENTATIONS = [
    planning.implementation(
        "cross_entropy_rows",
        cross_entropy,
        _launch,
        _options(8192, 16384),
        _options(2048, 4096),
        _declines,
        unmeasured=True,
    )
]
