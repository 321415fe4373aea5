"""The samplers, and the choice of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import require_floating, require_shape
from infini.ops._compat.adapter import Target, require_rank
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare._dtypes import is_integral, widen


def _check_token(out: Tensor, logits: Tensor) -> None:
    require_shape("out", out)
    if not is_integral(out.dtype) or out.dtype is torch.bool:
        raise ArgumentTypeError(f"`out` must have an integer dtype, not {out.dtype}")
    if logits.shape[0] - 1 > torch.iinfo(out.dtype).max:
        raise ArgumentTypeError(f"`out` has dtype {out.dtype}, which cannot hold every token")
    if out.device != logits.device:
        raise ArgumentValueError(f"`out` is on device {out.device}, not {logits.device}")


def random_sample_infinilm(
    argmax: Target,
    logits: Tensor,
    random_val: float,
    topp: float,
    topk: int,
    temperature: float,
    out: Tensor | None = None,
) -> Tensor:
    """The token at `random_val` of the way through the likeliest `topk` and `topp` of `[V]`."""
    require_rank("logits", logits, "V")
    require_floating("logits", logits)
    if logits.shape[0] == 0:
        raise ArgumentValueError("`logits` is empty")
    if not (0 <= random_val <= 1 and topp >= 0 and temperature >= 0):
        raise ArgumentValueError(
            "`random_val` must be from 0 to 1, and `topp` and `temperature` at least 0"
        )
    if out is not None:
        _check_token(out, logits)
    if topk == 1 or random_val == 0 or topp == 0 or temperature == 0:
        token: Tensor = argmax(logits)
    else:
        ordered, tokens = widen(logits).sort(descending=True, stable=True)
        chances = ((ordered - ordered[0]) / temperature).softmax(0)
        totals = chances[: topk if topk > 0 else None].cumsum(0)
        is_reached = totals >= random_val * totals[-1].clamp(max=topp)
        # Indexing by a 0-d tensor would wait for the device.
        token = tokens.gather(0, argmax(is_reached.float(), 0, True)).squeeze(0)
    return token if out is None else out.copy_(token)


def _limit(p: Tensor | None) -> Tensor | None:
    """To our sampler, 0 keeps the likeliest alone."""
    return None if p is None else p.where(p > 0, 1)


def top_k_top_p_sample_infinilm(
    sample: Target,
    logits: Tensor,
    k: Tensor | None = None,
    p: Tensor | None = None,
    seed: int | None = None,
    offset: int | None = None,
    out: Tensor | None = None,
) -> Any:
    """A token for each row of `[B, V]`. `k` and `p` are `[1]` or `[B]`; `p` limits in (0, 1)."""
    return sample(logits, k, _limit(p), seed=seed, offset=offset, out=out)


def top_k_top_p_sampler(
    sample: Target,
    logits: Tensor,
    k: Tensor | None = None,
    p: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`top_k_top_p_sample_infinilm`, with a seed from torch's generator."""
    return sample(logits, k, _limit(p), out=out)


def topksoftmax_infinilm(
    route: Target,
    input: Tensor,
    topk: int,
    norm: bool = False,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> Any:
    """Each row's best `topk` by its softmax: their fp32 weights, and their int32 ids."""
    return route(input, None, None, norm, values, indices, topk=topk)[:2]


TARGETS: dict[Callable[..., Any], str] = {
    random_sample_infinilm: "argmax",
    top_k_top_p_sample_infinilm: "top_k_top_p_sampling_from_logits",
    top_k_top_p_sampler: "top_k_top_p_sampling_from_logits",
    topksoftmax_infinilm: "topk_softmax",
}
