"""Slot 1: torch_npu's routing and grouped products. Nothing is read back to the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call, moe
from infini_ops_ascend._admission import FLOATS, FLOATS_ONLY, MAX_INNER, Run, implementation
from infini_ops_ascend._system import torch_npu

_MAX_EXPERTS, _GROUP_ALIGNMENT = 2048, 32
_MAX_GROUPS = 1024  # Of a product.


def _choose(routing: moe.Routing) -> tuple[Tensor, Tensor]:
    """The operator always renormalises a sigmoid, and never a softmax."""
    needs_scores = routing.is_sigmoid and not routing.renormalize
    weights, ids, scores = torch_npu().npu_moe_gating_top_k(
        routing.logits,
        routing.topk,
        bias=routing.bias,
        k_group=routing.kept_groups,
        group_count=routing.groups,
        group_select_mode=1,  # The best two.
        norm_type=int(routing.is_sigmoid),
        out_flag=needs_scores,
        eps=1e-20 if routing.groups > 1 else 1e-37,
    )
    if needs_scores:
        weights = scores.gather(1, ids.long())
    elif routing.renormalize and not routing.is_sigmoid:
        weights = weights / weights.sum(1, keepdim=True)
    return weights, ids


def _prepare_router(call: Call) -> Run | str:
    groups = call["num_expert_group"] if call.operator == "grouped_topk" else 1
    size = call.arguments[0].shape[1] // groups
    if size <= 2 or -(-size // _GROUP_ALIGNMENT) * _GROUP_ALIGNMENT * groups > _MAX_EXPERTS:
        return (
            f"takes over 2 experts to a group, and {_MAX_EXPERTS} in all with groups padded to 32"
        )
    return moe.router(call, _choose)


def _why_not_weights(rows: Tensor, *stacks: Tensor) -> str | None:
    if rows.dtype not in FLOATS:
        return FLOATS_ONLY
    for stack in stacks:
        if not (stack.is_contiguous() or stack.mT.is_contiguous()):
            return "the weights must be dense, or dense and transposed"
        if not stack.numel() or len(stack) > _MAX_GROUPS or max(stack.shape[1:]) > MAX_INNER:
            return f"takes 1 to {_MAX_GROUPS} matrices, with sides of 1 to {MAX_INNER}"
    return None


def _multiply(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The last group must end with the rows."""
    results: list[Tensor] = torch_npu().npu_grouped_matmul(
        [rows.contiguous()], [stack], group_list=ends, split_item=2, group_type=0, group_list_type=0
    )
    return results[0]


def _grouped_mm(rows: Tensor, stack: Tensor, offs: Tensor, out: Tensor) -> None:
    ends = offs.long().clamp(0, len(rows)).cummax(0).values
    is_spare = torch.arange(len(rows), device=rows.device) >= ends[-1:]
    ends[-1:].fill_(len(rows))
    out.copy_(_multiply(rows, stack, ends).masked_fill_(is_spare[:, None], 0))


def _experts(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> None:
    """A route that has no expert goes through the last one, and is then dropped."""
    (_, expert_map, *_, residual, out), count = rest, len(w1)
    ids = moe.local_experts(ids, expert_map, count)
    rows, places, sizes, _ = torch_npu().npu_moe_init_routing_v2(
        x.contiguous(),
        ids.clamp(max=count - 1),
        expert_num=count,
        expert_tokens_num_type=1,  # Counts.
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )
    ends = sizes.cumsum(0)
    inner = torch_npu().npu_swiglu(_multiply(rows, w1.mT, ends), -1)
    results = _multiply(inner, w2.mT, ends).index_select(0, places).view(*ids.shape, -1)
    shares = (results * weights.float()[..., None]).masked_fill_(ids[..., None] == count, 0)
    out.copy_(shares.sum(1) if residual is None else shares.sum(1) + residual)


def _prepare_experts(call: Call) -> Run | str:
    has_more = any(call[name] is not None for name in ("w1_bias", "w2_bias", "limit"))
    if call["activation"] != "silu" or call["interleaved"] or has_more:
        return "takes plain SwiGLU, with no bias"
    if not call["topk_ids"].numel():
        return "takes at least one route"
    return _why_not_weights(*call.arguments[:3]) or _experts


IMPLEMENTATIONS = (
    *(
        implementation(name, 1, "fused", _prepare_router)
        for name in ("topk_softmax", "topk_sigmoid", "grouped_topk")
    ),
    implementation(
        "grouped_mm", 1, "fused", lambda call: _why_not_weights(*call.arguments[:2]) or _grouped_mm
    ),
    implementation("fused_experts", 1, "fused", _prepare_experts),
)
