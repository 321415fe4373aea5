"""The choice of each token's experts."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import integers, shuffled
from infini.ops._catalog.common.requirements import require_floating, require_real, require_shape
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Kind, Make, Parameter, Result, bucket, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS

_ID_DTYPES = (torch.int32, torch.int64, getattr(torch, "uint32", None))
_RENORMALIZE = Parameter("renormalize", Kind.FLAG, False)
_FACTOR = Parameter("routed_scaling_factor", Kind.NUMBER, 1.0, trials=(2.5, 1))
_TOPK = Parameter("topk", Kind.INTEGER, None, keyword_only=True)
_DISTINCT_ROWS = 61


def _best(keys: Tensor, count: int) -> Tensor:
    """Ties go to the lower index, and NaN counts as -inf."""
    keys = keys.nan_to_num(-math.inf, math.inf, -math.inf)
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _scored(score: Any, logits: Tensor) -> Tensor:
    """In fp32 the CPU's result for a value depends on its place, which would break ties."""
    scores: Tensor = score(logits.double() if logits.is_cpu else logits.float())
    return scores.float()


def _check_scores(name: str, scores: Tensor, bias: Tensor | None, count: int) -> None:
    require_floating(name, scores)
    require_shape(name, scores, "tokens", "experts")
    if bias is not None:
        require_floating("bias", bias)
        require_shape("bias", bias, scores.shape[1])
    if not 1 <= count <= scores.shape[1]:
        raise ArgumentValueError(f"`topk` must be from 1 to {scores.shape[1]}, not {count}")


def _infer_plain(scores: Tensor, bias: Any, is_padding: Any, *rest: Any) -> tuple[Result, ...]:
    *factor, weights, ids, sources, count = rest[1:]
    require_real(routed_scaling_factor=next(iter(factor), 1))
    if count is None:
        given = [tensor for tensor in (weights, ids, sources) if tensor is not None]
        if not given or given[0].dim() != 2:
            raise ArgumentValueError("pass `topk`, or outputs of shape [tokens, topk]")
        count = given[0].shape[1]
    _check_scores("gating_output", scores, bias, count)
    if is_padding is not None:
        require_shape("is_padding", is_padding, scores.shape[0])
        if is_padding.dtype is not torch.bool:
            raise ArgumentTypeError(f"`is_padding` must be bool, not {is_padding.dtype}")
    id_dtype = ids.dtype if ids is not None and ids.dtype in _ID_DTYPES else torch.int32
    return tuple(
        Result((scores.shape[0], count), t) for t in (torch.float32, id_dtype, torch.int32)
    )


def _choose(score: Any, logits: Tensor, bias: Any, is_padding: Any, *rest: Any) -> Any:
    renormalize, *factor, given, _, _, _ = rest
    scores, (tokens, count) = _scored(score, logits).nan_to_num(0), given.shape
    ids = _best(scores if bias is None else scores + bias.float(), count)
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total > 0, 1)
    sources = torch.arange(count * tokens, device=ids.device).view(count, tokens).T
    ids = ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1)
    return weights * next(iter(factor), 1), ids, sources


def _well_apart(generator: torch.Generator, scores: Tensor) -> Tensor:
    """Rounding, which differs by slot, could reorder scores that are close."""
    tokens, experts = scores.shape
    rows = torch.stack([shuffled(generator, experts) for _ in range(_DISTINCT_ROWS)])
    return (rows * 6 / experts - 3)[torch.arange(tokens, device="cpu") % _DISTINCT_ROWS]


def _plain_samples(bias: str, ids: str, make: Make) -> Iterator[dict[str, Any]]:
    yield {"gating_output": make(1, 128), "topk": 8, "renormalize": True}
    yield {"gating_output": make(5, 60), bias: make(60).float() / 50, "topk": 6}
    is_padding = integers(make, [0, 1, 0], torch.bool)
    yield {"gating_output": make(3, 7), "is_padding": is_padding, "topk": 7}
    tied = {"gating_output": make(4, 1).expand(4, 300).contiguous(), "renormalize": True}
    yield tied | {ids: integers(make, [[0] * 3] * 4, torch.int64)}


def _plain(name: str, summary: str, score: Any, bias: str, ids: str, *more: Any) -> Declaration:
    inputs = (
        Parameter("gating_output"),
        *(Parameter(n, default=None) for n in (bias, "is_padding")),
    )
    outputs = map(output, ("topk_weights", ids, "token_expert_indices"))
    return Declaration(
        name,
        summary,
        (*inputs, _RENORMALIZE, *more, *outputs, _TOPK),
        infer=_infer_plain,
        reference=functools.partial(_choose, score),
        samples=functools.partial(_plain_samples, bias, ids),
        dtypes=FLOATS,
        accuracy=Accuracy.POINTWISE,
        sizes=lambda scores, *rest: {
            "tokens": bucket(len(scores)),
            "experts": scores.shape[1],
            "k": rest[-2].shape[1],
        },
        valid_values=lambda generator, scores, *_: {
            "gating_output": _well_apart(generator, scores),
            bias: 0.25,
        },
    )


_GROUPED = (
    Parameter("scores"),
    Parameter("bias", default=None),
    *(Parameter(name, Kind.INTEGER) for name in ("num_expert_group", "topk_group", "topk")),
    _RENORMALIZE,
    _FACTOR,
    Parameter("scoring_func", Kind.INTEGER, 0),
    output("topk_values"),
    output("topk_indices"),
)


def _infer_grouped(*values: Any) -> tuple[Result, ...]:
    a = named(_GROUPED, values)
    _check_scores("scores", a.scores, a.bias, a.topk)
    require_real(routed_scaling_factor=a.routed_scaling_factor)
    (tokens, experts), groups = a.scores.shape, a.num_expert_group
    if groups < 1 or experts % groups:
        raise ArgumentValueError(f"`num_expert_group`, {groups}, must divide the {experts} experts")
    if not 1 <= a.topk_group <= groups or a.topk > a.topk_group * (experts // groups):
        raise ArgumentValueError(
            f"`topk_group`, {a.topk_group}, must be at most {groups}, and hold {a.topk} experts"
        )
    if a.scoring_func not in (0, 1):
        raise ArgumentValueError(f"`scoring_func` must be 0 or 1, not {a.scoring_func}")
    return Result((tokens, a.topk), torch.float32), Result((tokens, a.topk), torch.int32)


def _choose_in_groups(*values: Any) -> tuple[Tensor, ...]:
    a = named(_GROUPED, values)
    is_finite = a.scores.isfinite()
    scores = _scored(torch.sigmoid, a.scores).to(a.scores.dtype) if a.scoring_func else a.scores
    keys = scores if a.bias is None else scores + a.bias.to(scores.dtype)
    keys = keys.where(is_finite & ~keys.isnan(), -math.inf).unflatten(1, (a.num_expert_group, -1))
    groups = _best(keys.topk(min(2, keys.shape[2])).values.sum(2), a.topk_group)
    is_kept = torch.zeros_like(keys[..., 0], dtype=torch.bool).scatter_(1, groups, True)
    ids = _best(keys.where(is_kept[..., None], -math.inf).flatten(1), a.topk)
    weights = scores.float().where(is_finite, 0).gather(1, ids)
    if a.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * a.routed_scaling_factor, ids


def _grouped_samples(make: Make) -> Iterator[dict[str, Any]]:
    for tokens, experts, *choice in (
        (1, 256, 8, 4, 8),
        (7, 60, 3, 2, 5),
        (3, 6, 6, 4, 2),
        (4, 9, 1, 1, 3),
    ):
        sizes = dict(zip(("num_expert_group", "topk_group", "topk"), choice, strict=True))
        is_sigmoid = experts > 9
        bias = None if experts == 9 else make(experts).float() / 8
        options = {"scoring_func": int(is_sigmoid), "renormalize": is_sigmoid}
        yield {"scores": make(tokens, experts), "bias": bias} | sizes | options


DECLARATIONS = (
    _plain(
        "topk_softmax",
        "each row's best `topk` by its softmax: their weights, their ids, and `j * tokens + t`",
        lambda logits: logits.softmax(1),
        *("bias", "topk_indices"),
    ),
    _plain(
        "topk_sigmoid",
        "the same by the sigmoid, with the weights scaled last",
        torch.sigmoid,
        *("e_score_correction_bias", "topk_ids", _FACTOR),
    ),
    Declaration(
        "grouped_topk",
        "each row's best `topk` within its best `topk_group` groups: their weights and their ids",
        _GROUPED,
        infer=_infer_grouped,
        reference=_choose_in_groups,
        samples=_grouped_samples,
        dtypes=FLOATS,
        details="`scoring_func` is 0 for `scores` as they are, or 1 for their sigmoid.",
        accuracy=Accuracy.POINTWISE,
        sizes=lambda scores, *_: {"tokens": bucket(len(scores)), "experts": scores.shape[1]},
        valid_values=lambda generator, scores, *_: {
            "scores": _well_apart(generator, scores),
            "bias": 0.25,
        },
    ),
)
