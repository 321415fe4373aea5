"""Routers, and a layer's experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

import infini.ops as ops
from infini.ops._integrations.vllm.options import unsupported

# By vLLM's name, what `fused_experts` takes.
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: {"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2_no_mul")},
    "swigluoai": {"activation": "swigluoai"},
    "swigluoai_uninterleave": {"activation": "swigluoai", "interleaved": False},
}


class Experts(FusedMoEMethodBase):
    """Whoever loads the weights calls `hold`."""

    is_monolithic = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def hold(self, layer: Any, *weights: Any) -> None:
        name = layer.activation.value
        if name not in _ACTIVATIONS:
            raise unsupported(f"The experts' activation `{name}`")
        if layer.apply_router_weight_on_input:
            raise unsupported("Weighting the experts' inputs, as Llama 4 does,")
        if layer.swiglu_beta not in (None, float(name.startswith("swigluoai"))):
            raise unsupported(f"The experts' `swiglu_beta` of {layer.swiglu_beta}")
        options = {
            "limit": layer.swiglu_limit,
            "alpha": layer.swiglu_alpha,
            "expert_map": layer.expert_map,
            "w1_bias": layer.w13_bias if self.moe.has_bias else None,
            "w2_bias": layer.w2_bias if self.moe.has_bias else None,
        }
        self.weights = weights
        self._options = _ACTIVATIONS[name] | {k: v for k, v in options.items() if v is not None}

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        w1, w2 = self.weights
        return ops.fused_experts(x, w1, w2, topk_weights, topk_ids, **self._options)


class PlainExperts(Experts, UnquantizedFusedMoEMethod):
    create_weights = UnquantizedFusedMoEMethod.create_weights

    def process_weights_after_loading(self, layer: Any) -> None:
        self.hold(layer, layer.w13_weight.data, layer.w2_weight.data)


Routing = Callable[..., tuple[Tensor, Tensor]]


def routing_of(router: Any) -> Routing | None:
    """Its `_compute_routing`, unless it is of a kind that we lack."""
    kinds = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
    if type(router).__name__ not in kinds or router.scoring_func not in ("softmax", "sigmoid"):
        return None
    if getattr(router, "_hash_indices_table", None) is not None:
        return None
    if getattr(router, "num_fused_shared_experts", 0):
        return None
    bias = getattr(router, "e_score_correction_bias", None)
    groups, kept = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)
    factor, is_sigmoid = (
        getattr(router, "routed_scaling_factor", 1),
        router.scoring_func == "sigmoid",
    )
    count, renormalize = router.top_k, router.renormalize
    is_grouped = kept < groups < router.global_num_experts
    if is_grouped and (bias is None or router.global_num_experts % groups):
        return None  # It ranks a group by its best score, and ours by its best two.

    def route(hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if is_grouped:
            scores = logits.float() if is_sigmoid else logits.float().softmax(-1)
            settings = groups, kept, count, renormalize, factor, int(is_sigmoid)
            return ops.grouped_topk(scores, bias, *settings)
        if is_sigmoid:
            return ops.topk_sigmoid(logits, bias, None, renormalize, factor, topk=count)[:2]
        weights, ids = ops.topk_softmax(logits, bias, None, renormalize, topk=count)[:2]
        return weights if factor == 1 else weights.mul_(factor), ids

    return route
