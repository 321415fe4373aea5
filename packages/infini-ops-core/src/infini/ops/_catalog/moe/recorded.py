"""`fused_experts` in steps that autograd can record: sort, multiply twice in groups, and sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops._catalog.moe import routes


class _Regroup(torch.autograd.Function):
    """Copies each token to its routes, or sums them. Each is the other's gradient.

    Torch's own gradient of a gather would sort or add atomically, in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor, sums: bool) -> Tensor:
        ctx.save_for_backward(tokens, places)
        ctx.sums = sums
        if not sums:
            return ops.embedding(tokens, rows)
        gathered = ops.embedding(places, rows)
        return gathered.sum(1) if rows.dtype is torch.float64 else ops.moe_sum(gathered)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _regroup(grad, *ctx.saved_tensors, not ctx.sums), None, None, None


_regroup: Any = _Regroup.apply


def _gated(both: Tensor, a: Any, activated: Callable[..., Tensor]) -> Tensor:
    if a.limit is None and not a.interleaved:
        if a.activation == "silu":
            return ops.silu_and_mul(both)
        if a.activation in ("gelu", "gelu_tanh"):
            return ops.gelu_and_mul(both, "none" if a.activation == "gelu" else "tanh")
    return activated(both, a.activation, a.interleaved, a.limit, a.alpha)


def in_steps(a: Any, activated: Callable[..., Tensor]) -> Tensor:
    """`a` has the arguments by name. Routes with no expert sort last, where products are zeros."""
    x, ids, count = a.hidden_states, a.topk_ids, len(a.w1)
    if a.expert_map is not None:
        ids = routes.experts_of(ids, a.expert_map, count)
    # One call, for which torch needs a dozen. With each route as a token, it gives their order.
    starts, _, _, picked, places = ops.get_cutlass_moe_mm_data(
        ids.reshape(-1, 1), max(count, 1), 1, 1
    )
    order = picked // max(a.topk_ids.shape[1], 1), places.view(a.topk_ids.shape)
    ends = starts[1 : count + 1]
    shares = a.topk_weights.reshape(-1, 1).index_select(0, picked).to(x.dtype)
    if a.w1_bias is not None or a.w2_bias is not None:
        experts = routes.experts_of(ids, None, count)[picked]

    def bias_of(bias: Tensor) -> Tensor:
        return ops.embedding(experts, functional.pad(bias, (0, 0, 0, 1)))

    both = ops.grouped_mm(_regroup(x, *order, False), a.w1.mT, ends)
    inner = _gated(both if a.w1_bias is None else both + bias_of(a.w1_bias), a, activated)
    results = ops.grouped_mm(ops.mul(inner, shares), a.w2.mT, ends)
    if a.w2_bias is not None:
        results = results.addcmul(bias_of(a.w2_bias), shares.where(experts[:, None] < count, 0))
    total: Tensor = _regroup(results, *order, True)
    return total if a.residual is None else total + a.residual
