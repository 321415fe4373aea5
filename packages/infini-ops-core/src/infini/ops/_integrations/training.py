"""What the layers do differently when gradients or autocast are on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._registry.registry import REGISTRY

_ACTIVATIONS = {"silu": "silu", "none": "gelu", "tanh": "gelu_tanh"}


def has_kernel(operator: str, device: torch.device) -> bool:
    """Without one, torch's own backward pass is the quicker."""
    return device.type != "meta" and REGISTRY.platform(device).is_offered(operator)


def lowered(*tensors: Any) -> list[Any]:
    """As autocast would pass them to a product."""
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind) or tensors[0].dtype is torch.float64:
        return list(tensors)
    return [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in tensors]


def _gated(up: Tensor, gate: Tensor, kind: str) -> Tensor:
    return ops.swiglu(up, gate) if kind == "silu" else ops.gelu(gate, kind) * up


class _GatedLinear(torch.autograd.Function):
    """Makes the linear's input again in the backward pass. It would be a fifth of what is kept."""

    @staticmethod
    def forward(ctx: Any, kind: str, up: Tensor, gate: Tensor, weight: Any, bias: Any) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(up, gate, weight)
        inner = _gated(up, gate, kind)
        return inner if weight is None else functional.linear(inner, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (up, gate, weight), of_weight, of_bias = ctx.saved_tensors, None, None
        if weight is not None:
            rows = grad.reshape(-1, grad.shape[-1])
            if ctx.needs_input_grad[3]:
                of_weight = rows.T @ _gated(up, gate, ctx.kind).reshape(-1, up.shape[-1])
            of_bias = rows.sum(0) if ctx.needs_input_grad[4] else None
            grad = (rows @ weight).view(up.shape).to(up.dtype)
        grads = ops.gated_activation_backward(grad, up, gate, _ACTIVATIONS[ctx.kind])
        return None, *grads, of_weight, of_bias


def gated_linear(kind: str, up: Tensor, gate: Tensor, weight: Any = None, bias: Any = None) -> Any:
    """`kind` is `"silu"` or GELU's `approximate`. With no `weight`, only the gating."""
    if weight is not None:
        up, gate, weight, bias = lowered(up, gate, weight, bias)
    return _GatedLinear.apply(kind, up, gate, weight, bias)


class ResultDtypes(dict[object, torch.dtype]):
    """A norm's own code decides what it makes of mixed dtypes, and of autocast."""

    def of(self, module: Any, input: Tensor) -> torch.dtype:
        dtypes = (tensor.dtype for tensor in module._parameters.values() if tensor is not None)
        key = input.device.type, _torch_probes.autocast_dtype(input.device.type), input.dtype
        if (key := (*key, *dtypes)) not in self:  # type: ignore[assignment]
            with torch.no_grad():
                row = input[(slice(1),) * (input.dim() - 1)]
                self[key] = type(module).forward(module, row).dtype
        return self[key]
