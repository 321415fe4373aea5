"""The convolutions of `torch.nn.functional`, which ATen has no `out=` overload for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops._catalog.common.requirements import require_choice
from infini.ops._compat.adapter import Target
from infini.ops._config import TORCH_SLOT
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare._binding import number_type
from infini.ops.declare._checking import check_output
from infini.ops.declare._declaration import Result

Sizes = int | Sequence[int]
_MAX_TORCH_RANK = 3


def _each(name: str, value: Any, rank: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(number_type(item) is int for item in values):
        raise ArgumentTypeError(f"`{name}` must be an integer or a list of them, not {value!r}")
    if len(values) not in (1, rank) or min(values) < least:
        raise ArgumentValueError(
            f"`{name}` must be 1 or {rank} integers of at least {least}, not {value!r}"
        )
    return [operator.index(item) for item in values] * (rank // len(values))


def _padded(
    input: Tensor, weight: Tensor, padding: Sizes | str, strides: list[int], dilations: list[int]
) -> tuple[Tensor, list[int]]:
    """The input with any padding that is on one side alone, and the padding on both."""
    if not isinstance(padding, str):
        return input, _each("padding", padding, len(strides), 0)
    require_choice("padding", padding, ("same", "valid"))
    if padding == "valid":
        return input, [0] * len(strides)
    if max(strides) > 1:
        raise ArgumentValueError("`padding='same'` needs a `stride` of 1")
    totals = [step * (weight.shape[2 + dim] - 1) for dim, step in enumerate(dilations)]
    if any(total % 2 for total in totals):
        input = functional.pad(input, [n for total in totals[::-1] for n in (0, total % 2)])
    return input, [total // 2 for total in totals]


def _batched(
    convolve: Target,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: list[list[int]],
    groups: int,
    out: Tensor | None,
) -> Any:
    """`steps` are the strides, the padding and the dilations."""
    rank = weight.dim() - 2
    if rank <= _MAX_TORCH_RANK:
        return convolve(input, weight, bias, *steps, False, [0] * rank, groups, out)
    # The first dimension's windows join the batch, and its taps join the channels.
    stride, padding, dilation = (each[0] for each in steps)
    padded = functional.pad(input, [0, 0] * (rank - 1) + [padding, padding])
    windows = padded.unfold(2, dilation * (weight.shape[2] - 1) + 1, stride)[..., ::dilation]
    folded = windows.transpose(1, 2).movedim(-1, 3).flatten(2, 3).flatten(0, 1)
    rest = [each[1:] for each in steps]
    result = _batched(convolve, folded, weight.flatten(1, 2), bias, rest, groups, None)
    result = result.unflatten(0, (input.shape[0], windows.shape[2])).transpose(1, 2)
    if out is None:
        return result.contiguous()
    check_output("out", out, Result(result.shape, result.dtype, convertible=True))
    return ops.copy(result, out=out, implementation_index=TORCH_SLOT)


def conv_infinilm(
    convolve: Target,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Sizes | str = 0,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    groups: int = 1,
    out: Tensor | None = None,
) -> Any:
    """A convolution of any rank. Unlike torch's, it takes `padding` before `stride`."""
    rank = weight.dim() - 2
    if rank < 1 or input.dim() - rank not in (1, 2):
        raise ArgumentValueError(
            f"`input` {list(input.shape)} and `weight` {list(weight.shape)} must be [N, C, ...] "
            "or [C, ...], and [C_out, C / groups, ...]"
        )
    strides, dilations = _each("stride", stride, rank, 1), _each("dilation", dilation, rank, 1)
    input, paddings = _padded(input, weight, padding, strides, dilations)
    steps = [strides, paddings, dilations]
    if input.dim() == weight.dim():
        return _batched(convolve, input, weight, bias, steps, groups, out)
    batch_out = None if out is None else out[None]
    result = _batched(convolve, input[None], weight, bias, steps, groups, batch_out)
    return result[0] if out is None else out


def _of_rank(rank: int) -> Callable[..., Any]:
    def conv(
        convolve: Target,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        out: Tensor | None = None,
    ) -> Any:
        """As in `torch.nn.functional`."""
        if weight.dim() != rank + 2:
            raise ArgumentValueError(
                f"`weight` must have {rank + 2} dimensions, not shape {list(weight.shape)}"
            )
        return conv_infinilm(convolve, input, weight, bias, padding, stride, dilation, groups, out)

    conv.__name__ = f"conv{rank}d"
    return conv


TARGETS: dict[Callable[..., Any], str] = dict.fromkeys(
    (conv_infinilm, *map(_of_rank, (1, 2, 3))), "convolution"
)
