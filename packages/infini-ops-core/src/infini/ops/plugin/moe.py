"""What our MoE operators promise beyond a vendor's kernels. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infini.ops.declare import Call, Run

__all__ = ["Routing", "local_experts", "router"]

_HUGE = 1e30


class Routing(NamedTuple):
    """A choice of experts. The tensors are dense, finite and fp32."""

    logits: Tensor
    bias: Tensor | None
    topk: int
    renormalize: bool
    is_sigmoid: bool  # Or else the softmax.
    # A group scores the sum of its best two, and `kept_groups` of them are chosen from.
    groups: int = 1
    kept_groups: int = 1


Choose = Callable[[Routing], tuple[Tensor, Tensor]]


def _finite(tensor: Tensor, highest: float = _HUGE) -> Tensor:
    return tensor.float().nan_to_num(-_HUGE, highest, -_HUGE).contiguous()


def _plain(choose: Choose, is_sigmoid: bool) -> Run:
    def run(logits: Tensor, bias: Any, is_padding: Any, renormalize: bool, *rest: Any) -> None:
        *factor, weights_out, ids_out, sources, _ = rest
        tokens, count = ids_out.shape
        if not is_sigmoid:  # A row that has no softmax scores 0 throughout.
            is_void = ~logits.amax(1, keepdim=True).isfinite()
            logits = logits.masked_fill(is_void, 0)
        bias = None if bias is None else _finite(bias)
        weights, ids = choose(Routing(_finite(logits), bias, count, bool(renormalize), is_sigmoid))
        weights = weights.nan_to_num(0)  # Renormalising may divide 0 by 0.
        weights_out.copy_(weights * factor[0] if is_sigmoid else weights.masked_fill_(is_void, 0))
        ids_out.copy_(ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1))
        order = torch.arange(count * tokens, dtype=sources.dtype, device=sources.device)
        sources.copy_(order.view(count, tokens).T)

    return run


def _grouped(choose: Choose) -> Run:
    def run(scores: Tensor, bias: Any, groups: int, kept: int, count: int, *rest: Any) -> None:
        renormalize, factor, _, weights_out, ids_out = rest
        bias = scores.new_zeros(scores.shape[1]) if bias is None else _finite(bias)
        logits = _finite(scores, -_HUGE)
        weights, ids = choose(Routing(logits, bias, count, bool(renormalize), True, groups, kept))
        weights_out.copy_(weights.nan_to_num(0) * factor)
        ids_out.copy_(ids)

    return run


def router(call: Call, choose: Choose) -> Run | str:
    """The `run` of `topk_softmax`, `topk_sigmoid` or `grouped_topk`, or why there is none.

    `choose` returns the fp32 weights and int32 ids, best first. In `grouped_topk` it always gets a
    bias, and a logit that is not finite scores 0, where slot 8 ranks it below any bias.
    """
    if call.operator != "grouped_topk":
        return _plain(choose, call.operator == "topk_sigmoid")
    # In 16 bits, ours rounds the scores before it chooses.
    if call["scores"].dtype is not torch.float32 or call["scoring_func"] != 1:
        return "takes float32 `scores`, and only their sigmoid"
    return _grouped(choose)


def local_experts(topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Tensor:
    """Each route's expert as dense int32, or `count` if it has none."""
    ids = topk_ids
    if expert_map is not None:
        known = len(expert_map)
        ids = ids.masked_fill((ids < 0) | (ids >= known), known)
        ids = torch.nn.functional.pad(expert_map, (0, 1), value=-1)[ids]
    return ids.masked_fill((ids < 0) | (ids >= count), count).int().contiguous()
