"""Puts a loaded model's layers on our operators, and says which they are."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import infini.ops as ops
from infini.ops._integrations.vllm import experts, linears
from infini.ops._integrations.vllm.attention import Latent, Paged
from infini.ops._integrations.vllm.latents import LatentAttention

Forward = Callable[..., Any]


def _norm(module: Any) -> Forward | None:
    if module.variance_size_override is not None:
        return None
    weight, eps = module.weight if module.has_weight else None, module.variance_epsilon

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return ops.rms_norm(x, weight, eps)
        if residual.dtype is not x.dtype:
            return module.forward_native(x, residual)
        return ops.add_rms_norm(x, residual, weight, eps)

    return forward


def _gemma_norm(module: Any) -> Forward:
    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        total = x if residual is None else ops.add(x, residual)
        result = ops.rms_norm(total, module.weight, module.variance_epsilon, weight_offset=1.0)
        return result if residual is None else (result, total)

    return forward


def _layer_norm(module: Any) -> Forward:
    shape = getattr(module, "normalized_shape", None) or module.weight.shape
    return lambda x: ops.layer_norm(x, shape, module.weight, module.bias, module.eps)


def _rotary(module: Any) -> Forward:
    axes: dict[str, Any] = {}
    if getattr(module, "mrope_section", None):
        axes = {name: getattr(module, name) for name in ("mrope_section", "mrope_interleaved")}

    def forward(positions: Tensor, query: Tensor, key: Any = None, offsets: Any = None) -> Any:
        ops.rotary_embedding(
            positions if offsets is None else positions + offsets,
            *(query, key, module.cos_sin_cache, module.head_size, module.is_neox_style),
            **(axes if positions.dim() > 1 else {}),
        )
        return query, key

    return forward


def _gelu(approximate: str) -> Callable[[Any], Forward]:
    return lambda _: lambda x: ops.gelu(x, approximate)


_ROTARIES = (RotaryEmbedding, DeepseekScalingRotaryEmbedding, MRotaryEmbedding)
# A subclass is taken too, unless it computes in its own way.
_KINDS: list[tuple[Any, str, Callable[[Any], Forward | None]]] = [
    (layernorm.RMSNorm, "norm", _norm),
    (layernorm.GemmaRMSNorm, "norm", _gemma_norm),
    *((kind, "norm", _layer_norm) for kind in (nn.LayerNorm, layernorm.LayerNorm)),
    *((kind, "rotary", _rotary) for kind in _ROTARIES),
    (activation.SiluAndMul, "activation", lambda _: ops.silu_and_mul),
    (activation.GeluAndMul, "activation", lambda m: lambda x: ops.gelu_and_mul(x, m.approximate)),
    (activation.GELU, "activation", _gelu("none")),
    (activation.GELUTanh, "activation", _gelu("tanh")),
    (activation.NewGELU, "activation", _gelu("tanh")),
]


def _computes_as(module: nn.Module, kind: type) -> bool:
    names = ("forward", "forward_native")
    return isinstance(module, kind) and all(
        getattr(type(module), name, None) is getattr(kind, name, None) for name in names
    )


def _adopt(module: Any) -> Iterator[tuple[bool, str]]:
    """For each part of the module: whether it is ours now, and its role or else its class."""
    own, method = type(module).__name__, getattr(module, "quant_method", None)
    if isinstance(module, LinearBase):
        if type(method) is UnquantizedLinearMethod:
            module.quant_method = method = linears.PlainLinear(module)
        if isinstance(method, linears.Multiplying):
            yield True, f"linear{_format(method.products[0].weight)}"
        else:
            yield False, type(method).__name__
    elif type(method) is UnquantizedEmbeddingMethod:
        module.quant_method = linears.PlainEmbedding()
        yield True, "embedding or head"
    elif isinstance(module, MoERunner):
        if routing := experts.routing_of(module.router):
            module.router._compute_routing = routing
        yield bool(routing), "router" if routing else type(module.router).__name__
        if isinstance(method := module.routed_experts.quant_method, experts.Experts):
            yield True, f"experts{_format(method.weights[0])}"
        else:
            yield False, type(method).__name__
    elif isinstance(module, MLAAttention) and isinstance(module.impl, Latent):
        module.forward = LatentAttention(module)
        yield True, "latent attention"
    elif isinstance(module, Attention) and isinstance(module.impl, Paged):
        yield True, "attention"
    else:
        for kind, role, make in _KINDS:
            if _computes_as(module, kind) and (forward := make(module)):
                module.forward = forward
                yield True, role
                return
        is_part = isinstance(module, ApplyRotaryEmb | experts.Experts) or own == "LogitsProcessor"
        if isinstance(module, CustomOp | Attention | nn.Linear) and not is_part:
            yield False, own


def _format(weight: Any) -> str:
    return "" if isinstance(weight, Tensor) else f" in {weight.format}"


def adopt(model: nn.Module) -> str:
    """Returns the line for the log."""
    inner = {
        id(child)
        for module in model.modules()
        if isinstance(module, MLAAttention)
        for child in module.children()
        if isinstance(child, CustomOp)
    }
    modules = [module for module in model.modules() if id(module) not in inner]
    counts = collections.Counter(part for module in modules for part in _adopt(module))

    def listed(wanted: bool) -> str:
        parts = sorted((name, n) for (is_ours, name), n in counts.items() if is_ours == wanted)
        return ", ".join(f"{name} ({count})" for name, count in parts)

    return f"{listed(True)}. Left to vLLM: {listed(False) or 'none'}."
