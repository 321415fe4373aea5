"""Routing and grouped products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call, moe
from infini_ops_cambricon._fused import rows
from infini_ops_cambricon._fused.common import Run, vendor

_ACTIVATIONS = {"silu": ("silu", "none"), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


def _choose(routing: moe.Routing) -> tuple[Tensor, Tensor]:
    choose = vendor.moe_sigmoid_topk if routing.is_sigmoid else vendor.moe_softmax_topk
    groups = (routing.groups, routing.kept_groups) if routing.groups > 1 else (-1, 0)
    # By name, as Cambricon's vLLM passes it.
    bias = {} if routing.bias is None else {"score_bias": routing.bias}
    weights, ids = choose(routing.logits, routing.topk, routing.renormalize, *groups, **bias)
    return weights, ids


def prepare_router(call: Call, variant: str) -> Run | str:
    if call.operator == "topk_softmax" and call["bias"] is not None:
        if not rows.takes(vendor.moe_softmax_topk, "score_bias"):
            return "this `torch_mlu_ops` adds no bias to a softmax"
    elif call.operator == "grouped_topk" and call["scores"].shape[1] < 2 * call["num_expert_group"]:
        return "takes at least 2 experts to a group"
    return moe.router(call, _choose)


def _why_not(*stacks: Tensor) -> str | None:
    if all(stack.numel() and stack.is_contiguous() for stack in stacks):
        return None
    return "the weights must be dense as `[groups, N, K]`, and not empty"


def _multiply(x: Tensor, stack: Tensor, sizes: Tensor) -> Tensor:
    """Rows past the last group are left as they were allocated."""
    product: Tensor = vendor.group_gemm(x, stack, sizes, None, None, None, None, len(x))
    return product


def _zero_from(tensor: Tensor, first: Tensor) -> Tensor:
    return tensor.masked_fill_(torch.arange(len(tensor), device=tensor.device)[:, None] >= first, 0)


def _grouped_mm(x: Tensor, stack: Tensor, offs: Tensor, out: Tensor) -> None:
    ends = offs.clamp(0, len(x)).cummax(0).values
    sizes = ends.diff(prepend=ends.new_zeros(1)).int()
    out.copy_(_zero_from(_multiply(x.contiguous(), stack.mT, sizes), ends[-1:]))


def prepare_grouped_mm(call: Call, variant: str) -> Run | str:
    return _why_not(call["mat_b"].mT) or _grouped_mm


def prepare_experts(call: Call, variant: str) -> Run | str:
    has_more = any(call[name] is not None for name in ("w1_bias", "w2_bias", "limit"))
    if call["activation"] not in _ACTIVATIONS or call["interleaved"] or has_more:
        return "takes plain SwiGLU and GeGLU, with no bias"
    if not call["topk_ids"].numel():
        return "takes at least one route"
    mode = rows.activation_mode(*_ACTIVATIONS[call["activation"]], is_gated=True)
    if isinstance(mode, str):
        return mode

    def run(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> None:
        """Routes that have no expert go to one more, as if it were on another rank."""
        (_, expert_map, *_, residual, out), count = rest, len(w1)
        ids = moe.local_experts(ids, expert_map, count)
        tokens, places, sizes, starts = vendor.moe_gen_idx(ids, count + 1)
        routed = vendor.moe_expand_input(x.contiguous(), tokens, starts, 0, count)
        inner = vendor.active(_multiply(routed, w1, sizes[:count]), *mode)
        results = _zero_from(_multiply(inner, w2, sizes[:count]), starts[count : count + 1])
        weights = weights.float().masked_fill(ids == count, 0).contiguous()
        added = None if residual is None else residual.contiguous()
        out.copy_(vendor.moe_combine_result(results, weights, places, added, starts, 0, count))

    return _why_not(call["w1"], call["w2"]) or run
