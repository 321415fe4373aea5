"""`linear_cross_entropy`: its reductions, and when its gradients are made."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_indices,
    require_rows,
    require_shape,
)
from infini.ops._errors import UnsupportedError
from infini.ops.declare._dtypes import compute_dtype


def _solve(
    tensors: Any, grad: Tensor | None, settings: Any, needs: Any = (False,) * 3
) -> list[Any]:
    """Each row's loss, and then the gradient or `None` of each of the linear's tensors."""
    rows: Any = ops.linear_cross_entropy_rows
    made = rows(*tensors[:4], grad, tensors[4], *settings, *needs)
    rest = iter(made if any(needs) else (made,))
    return [next(rest) if is_made else None for is_made in (True, *needs)]


class _LinearCrossEntropy(torch.autograd.Function):
    """Where the gradient of each row's loss is known but for a factor, one pass gives all.

    Fp16 needs the factor, a loss scale, before it rounds.
    """

    @staticmethod
    def forward(ctx: Any, settings: Any, share: Tensor | None, *tensors: Any) -> Tensor:
        ctx.needs = [tensor is not None and tensor.requires_grad for tensor in tensors[:3]]
        ctx.settings = settings
        ctx.is_early = share is not None and tensors[0].dtype is not torch.float16
        if share is not None and ctx.is_early:
            losses, *kept = _solve(tensors, share.expand(len(tensors[0])), settings, ctx.needs)
        else:
            losses, kept = _solve(tensors, None, settings)[0], [*tensors, share]
        ctx.save_for_backward(*kept)
        return losses if share is None else losses.sum() * share  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_early:
            grads = [None if each is None else ops.mul(each, grad) for each in ctx.saved_tensors]
        else:
            *tensors, share = ctx.saved_tensors
            grad = grad if share is None else (grad * share).expand(len(tensors[0]))
            grads = _solve(tensors, grad, ctx.settings, ctx.needs)[1:]
        return None, None, *grads, None, None


def _count(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counts = target != ignore_index
    return counts if weight is None else weight[target.clamp(0, len(weight) - 1)] * counts


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, in at least fp32.

    `input` is `[..., hidden]`, and `target` has a class for each of its rows. `ignore_index` is
    -100 by default. With `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    """
    require_choice("reduction", reduction, ("none", "mean", "sum"))
    require_rows("input", input)
    require_indices("target", target)
    require_shape("target", target, *input.shape[:-1])
    if weight is not None:
        require_shape("weight", weight, linear_weight.shape[0])
        if weight.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("the classes' `weight` gets no gradient; detach it")
    factors: list[Any] = [
        input.reshape(target.numel(), input.shape[-1]),
        linear_weight,
        linear_bias,
    ]
    if torch.is_autocast_enabled(kind := input.device.type) and input.dtype is not torch.float64:
        factors = [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in factors]
    tensors, wide = (*factors, target.flatten(), weight), compute_dtype(factors[0].dtype)
    settings = -100 if ignore_index is None else ignore_index, label_smoothing, softcap
    share = None if reduction == "none" else target.new_ones((), dtype=wide)
    if reduction == "mean":
        share = 1 / _count(target, weight, settings[0]).sum(dtype=wide)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in factors):
        loss: Tensor = _LinearCrossEntropy.apply(settings, share, *tensors)  # type: ignore[no-untyped-call]
    else:
        loss = _solve(tensors, None, settings)[0]
        loss = loss if share is None else loss.sum() * share
    return loss.view(target.shape) if share is None else loss
