"""Slot 1: the vLLM routers that importing `mcoplib._moe_C` registers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from infini.ops.plugin import Call, Implementation, moe

# Their parameters have changed between releases.
_COUNTS = {"topk_softmax": 6, "topk_sigmoid": 6, "grouped_topk": 8}
_MOST_IN_GROUPS = 32  # Both groups and chosen experts.


def _plain(routing: moe.Routing) -> tuple[Tensor, Tensor]:
    logits, kernels = routing.logits, torch.ops._moe_C
    weights = logits.new_empty(len(logits), routing.topk)
    ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    kernel = kernels.topk_sigmoid if routing.is_sigmoid else kernels.topk_softmax
    kernel(weights, ids, sources, logits, routing.renormalize, routing.bias)
    return weights, ids


def _grouped(routing: moe.Routing) -> tuple[Tensor, Tensor]:
    sizes, factor, sigmoid = (routing.groups, routing.kept_groups, routing.topk), 1.0, 1
    weights, ids = torch.ops._moe_C.grouped_topk(
        routing.logits, *sizes, routing.renormalize, factor, routing.bias, sigmoid
    )
    return weights, ids


def _prepare(call: Call, variant: str) -> Callable[..., None] | str:
    kernel = getattr(torch.ops._moe_C, call.operator, None)
    if kernel is None or len(kernel.default._schema.arguments) != _COUNTS[call.operator]:
        return f"this mcoplib has another `{call.operator}`, or none"
    if call.operator != "grouped_topk":
        return moe.router(call, _plain)
    groups = call["num_expert_group"]
    if max(groups, call["topk"]) > _MOST_IN_GROUPS or call["scores"].shape[1] < 2 * groups:
        return f"takes up to {_MOST_IN_GROUPS} groups of at least 2, and chooses as many experts"
    return moe.router(call, _grouped)


IMPLEMENTATIONS = [Implementation(name, 1, prepare=_prepare, name="mcoplib") for name in _COUNTS]
