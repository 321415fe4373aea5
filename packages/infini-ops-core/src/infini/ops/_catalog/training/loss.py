"""A linear and its cross entropy, some rows at a time, so that all the logits are never held."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops.declare._dtypes import compute_dtype

# Slot 8 makes several fp32 copies of a chunk's logits, and only a GPU needs so many rows.
_CHUNK_BYTES, _HOST_CHUNK_BYTES = 7 << 28, 1 << 26
# Up to so many chunks round a bf16 sum less than a second product of the logits would cost.
_NARROW_SUMS = 4


@dataclasses.dataclass(frozen=True)
class _Problem:
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    settings: tuple[int, float, float]

    def chunks(self) -> list[slice]:
        budget = _HOST_CHUNK_BYTES if self.input.is_cpu else _CHUNK_BYTES
        most = max(1, budget // max(len(self.linear_weight) * self.input.itemsize, 1))
        count = max(1, -(-len(self.input) // most))
        rows = min(most, max(-(-len(self.input) // (128 * count)), 1) * 128)
        return [slice(first, first + rows) for first in range(0, max(len(self.input), 1), rows)]

    def solve(self, grad: Tensor | None, needs: Any = (False,) * 3) -> tuple[Tensor, list[Any]]:
        """Each row's loss, and from their `grad` those of the three tensors that need one."""
        input, matrix, chunks = self.input, self.linear_weight, self.chunks()
        wide = compute_dtype(input.dtype)
        is_narrow = input.dtype is torch.bfloat16 and len(chunks) <= _NARROW_SUMS
        of_input = input.new_empty(input.shape) if needs[0] else None
        of_matrix = (
            torch.zeros_like(matrix, dtype=None if is_narrow else wide) if needs[1] else None
        )
        of_bias = matrix.new_zeros(len(matrix), dtype=wide) if needs[2] else None
        losses = input.new_empty(len(input), dtype=wide)
        room = input.new_empty(len(input[chunks[0]]), len(matrix))
        for rows in chunks:
            some = input[rows]
            logits = ops.linear(some, matrix, self.linear_bias, out=room[: len(some)])
            given: Any = (
                logits,
                self.target[rows],
                None if grad is None else grad[rows][: len(some)],
            )
            given += self.weight, *self.settings, losses[rows], None if grad is None else logits
            ops.cross_entropy_rows(*given)
            if of_input is not None:
                ops.mm(logits, matrix, out=of_input[rows])
            if of_matrix is not None:
                _add_product(of_matrix, logits.T, some)
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=wide)
        return losses, [of_input, of_matrix, of_bias]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype is left.dtype:
        ops.addmm(total, left, right, out=total)
        return
    step = max(1, _HOST_CHUNK_BYTES // (total.itemsize * max(*right.shape, 1)))
    for part, rows in zip(total.split(step), left.split(step), strict=True):
        part += ops.mm(rows, right)


class _LinearCrossEntropy(torch.autograd.Function):
    """Where the gradient of each row's loss is known but for a factor, one pass gives all.

    Fp16 needs the factor, a loss scale, before it rounds.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, settings, shares = arguments
        problem, needs = _Problem(*tensors, settings), ctx.needs_input_grad[:3]  # type: ignore[call-arg]
        is_early = shares is not None and problem.input.dtype is not torch.float16
        losses, grads = problem.solve(shares, needs) if is_early else problem.solve(None)
        ctx.settings = None if is_early else settings
        ctx.save_for_backward(*(grads if is_early else (*tensors, shares)))
        return losses if shares is None else losses.sum() * shares[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.settings is None:
            grads = [None if each is None else each * grad for each in ctx.saved_tensors]
        else:
            *tensors, shares = ctx.saved_tensors
            grad = grad if shares is None else grad * shares
            with _torch_probes.without_autocast():
                grads = _Problem(*tensors, ctx.settings).solve(grad, ctx.needs_input_grad)[1]  # type: ignore[call-arg]
        return *grads, None, None, None, None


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
    tensors: list[Any] = [input, linear_weight, linear_bias]
    if torch.is_autocast_enabled(kind := input.device.type) and input.dtype is not torch.float64:
        tensors = [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in tensors]
    require_one_float_dtype(input=tensors[0], linear_weight=tensors[1], linear_bias=tensors[2])
    require_shape("linear_weight", linear_weight, "classes", *input.shape[-1:])
    require_indices("target", target, *input.shape[:-1])
    if weight is not None:
        require_shape("weight", weight, len(linear_weight))
    tensors[0], rows = tensors[0].reshape(target.numel(), input.shape[-1]), target.flatten()
    settings = -100 if ignore_index is None else ignore_index, label_smoothing, softcap
    wide = compute_dtype(tensors[0].dtype)
    with _torch_probes.without_autocast():
        share = rows.new_ones((), dtype=wide)
        if reduction == "mean":
            share = 1 / _count(rows, weight, settings[0]).sum(dtype=wide)
        shares = None if reduction == "none" else share.expand(max(len(rows), 1))
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            loss: Tensor = _LinearCrossEntropy.apply(*tensors, rows, weight, settings, shares)  # type: ignore[no-untyped-call]
        else:
            loss = _Problem(*tensors, rows, weight, settings).solve(None)[0]  # type: ignore[call-arg]
            loss = loss if shares is None else loss.sum() * share
    return loss.view(target.shape) if shares is None else loss
