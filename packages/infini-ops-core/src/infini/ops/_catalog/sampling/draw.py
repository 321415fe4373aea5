"""Top-k, top-p and min-p sampling.

Each kept token gets Gumbel noise of its own, and the highest wins. Unlike one draw against a
running sum, that gives the same token when rounding moves another in or out of the kept set.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import integers, random_indices, take_rows
from infini.ops._catalog.common.requirements import require_choice, require_indices
from infini.ops._catalog.common.shorthand import added
from infini.ops._catalog.sampling import settings
from infini.ops._catalog.sampling.logits import check_logits, row_sizes
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    output,
)
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen
from infini.ops.declare._sizes import bucket

_LIMITS = (
    settings.per_row("top_k", none_means=0, trials=(50, 0, 3)),
    settings.per_row("top_p", none_means=1.0, trials=(0.9, 0.5, 1)),
)
_ORDER = Parameter("filter_apply_order", Kind.TEXT, "top_k_first")
_TEMPERATURE = settings.per_row(
    "temperature", 1, none_is_default=True, keyword_only=True, trials=(1, 2, 1, 0)
)
_MIN_P: dict[str, Any] = {"keyword_only": True, "trials": (0.05, 0, 0.5)}
_DRAW = (
    *(Parameter("logits"), *_LIMITS, Parameter("indices", default=None), _ORDER),
    Parameter("deterministic", Kind.FLAG, True),
    Parameter("check_nan", Kind.FLAG, False),
    *(*settings.STREAM, output(), _TEMPERATURE),
    settings.per_row("min_p", None, since=2, **_MIN_P),
    added("batch_invariant", Kind.FLAG, False),
)
_FILTER = (
    *(Parameter("logits"), *_LIMITS, _ORDER, output(), _TEMPERATURE),
    settings.per_row("min_p", None, **_MIN_P),
)
_VALID_VALUES = {"top_k": 50, "top_p": 0.9, "temperature": 1, "min_p": 0.05}


def _check_filters(a: Any) -> None:
    check_logits(a.logits)
    require_choice("filter_apply_order", a.filter_apply_order, ("top_k_first", "joint"))


def _infer_tokens(*values: Any) -> tuple[Result]:
    a = named(_DRAW, values)
    _check_filters(a)
    if a.indices is not None:
        require_indices("indices", a.indices, "draws")
    draws = (a.logits if a.indices is None else a.indices).shape[0]
    settings.check(a, _DRAW, a.logits.shape[0], draws)
    is_wide = a.out is not None and a.out.dtype is torch.int64
    return (Result((draws,), torch.int64 if is_wide else torch.int32),)


def _infer_probabilities(*values: Any) -> tuple[Result]:
    a = named(_FILTER, values)
    _check_filters(a)
    settings.check(a, _FILTER, a.logits.shape[0])
    return (Result(a.logits.shape, torch.promote_types(a.logits.dtype, torch.float32)),)


def _kept(scores: Tensor, top_k: Tensor, top_p: Tensor, is_joint: bool) -> Tensor:
    """Tokens that tie are kept or dropped together. The highest score is 0."""
    ordered, vocabulary = scores.sort(-1, descending=True).values, scores.shape[1]
    top_k = torch.where(top_k > 0, top_k, vocabulary).clamp_(max=vocabulary)
    in_top_k = ordered >= ordered.gather(1, top_k.expand(len(scores), 1) - 1)
    mass = (ordered.exp() if is_joint else ordered.exp() * in_top_k).cumsum(-1)
    in_top_p = (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p >= 1)
    last = (in_top_k[:, 1:] & in_top_p).sum(-1, keepdim=True)
    return scores >= ordered.gather(1, last)


def _filtered(a: Any, rows: settings.Rows) -> Tensor:
    """Each token's log-weight, which is -inf unless it may be drawn."""
    logits, indices = rows
    scores = widen(logits if indices is None else take_rows(logits, indices, "indices")[0])
    scores = scores.nan_to_num(-math.inf, math.inf, -math.inf)
    peak, greedy = scores.amax(-1, keepdim=True), scores.argmax(-1, keepdim=True)
    heat = rows.column(a.temperature, scores.dtype)
    is_random = (heat > 0) & (peak > -math.inf)
    scores = torch.where(scores == peak, 0, (scores - peak) / heat.where(is_random, 1))
    scores = scores.nan_to_num_(-math.inf, neginf=-math.inf)
    limits = rows.column(a.top_k, torch.int64), rows.column(a.top_p, scores.dtype)
    kept = _kept(scores, *limits, a.filter_apply_order == "joint")
    if a.min_p is not None:
        kept &= ~(scores < rows.column(a.min_p, scores.dtype).clamp(max=1).log())
    is_greedy = torch.arange(scores.shape[1], device=scores.device) == greedy
    return scores.where(kept.where(is_random, is_greedy), -math.inf)


def _tokens(*values: Any) -> tuple[Tensor]:
    a = named(_DRAW, values)
    if a.check_nan and a.logits.isnan().any():
        raise ValueError("`logits` holds NaN")
    rows = settings.Rows(a.logits, a.indices)
    scores = _filtered(a, rows)
    uniform = rows.uniform(a.seed, a.offset, scores, not a.batch_invariant)
    return ((scores - uniform.log_().neg_().log_()).argmax(-1),)


def _probabilities(*values: Any) -> tuple[Tensor]:
    return (_filtered(named(_FILTER, values), settings.Rows(values[0])).softmax(1),)


def _sizes(*values: Any) -> dict[str, int]:
    """Slots round differently, so an invariant call keeps to one whatever its batch."""
    a = named(_DRAW, values)
    draws = {} if a.batch_invariant else {"draws": bucket(len(a.out))}
    return draws | {"width": a.logits.shape[1]}


def _valid_values(
    generator: torch.Generator, logits: Tensor, top_k: Any, top_p: Any, indices: Any, *_: Any
) -> dict[str, Any]:
    values = _VALID_VALUES | {"seed": 1, "offset": 2}
    if indices is None:
        return values
    return {**values, "indices": random_indices(generator, len(logits), indices)}


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((1, 1), (5, 577), (2, 131072)):
        yield {"logits": make(*shape), "top_k": 40, "top_p": 0.8, "seed": 7}
    for order in ("top_k_first", "joint"):
        yield {
            "logits": make(3, 100),
            "top_k": integers(make, [0, 1, 30]),
            "top_p": make(3).float().sigmoid(),
            "indices": integers(make, [2, 0, 0, 1, 2]),
            "filter_apply_order": order,
            "seed": integers(make, [1, -2, 1 << 40], torch.int64),
            "offset": 3 << 32,
            "temperature": 0.7,
        }
    for min_p in (0.1, make(4).float().sigmoid()):
        yield {"logits": make(4, 300), "top_k": 0, "top_p": 0.95, "seed": 7, "min_p": min_p} | {
            "batch_invariant": torch.is_tensor(min_p)
        }


def _filter_samples(make: Make) -> Iterator[dict[str, Any]]:
    names = {parameter.name for parameter in _FILTER}
    for keywords in _samples(make):
        yield {name: value for name, value in keywords.items() if name in names}


def _eager(call: Call) -> Run | None:
    logits, top_k, top_p, indices = call.arguments[:4]
    if indices is not None or torch.is_tensor(top_k):
        return None

    def run(*_: Any) -> Any:
        ordered, tokens = logits.float().sort(-1, descending=True)
        chances = ordered[:, : top_k if top_k > 0 else None].softmax(-1)
        chances *= chances.cumsum(-1) - chances < top_p
        return tokens.gather(1, torch.multinomial(chances, 1))

    return run


DECLARATIONS = (
    Declaration(
        "top_k_top_p_sampling_from_logits",
        "a token for each row of `logits`, drawn from its `top_k` and `top_p` likeliest",
        _DRAW,
        infer=_infer_tokens,
        reference=_tokens,
        sizes=_sizes,
        flops=lambda logits, *rest: 50 * len(rest[8]) * logits.shape[1],
        accuracy=Accuracy.EXACT,
        samples=_samples,
        details="`indices` names the rows to draw from. It is int32, unless `out` is int64.",
        eager=_eager,
        substitutes=lambda *arguments: {"seed": 1} if arguments[7] is None else {},
        valid_values=_valid_values,
    ),
    Declaration(
        "top_k_top_p_probs_from_logits",
        "the probabilities that the sampler draws with, in at least fp32",
        _FILTER,
        infer=_infer_probabilities,
        reference=_probabilities,
        sizes=row_sizes,
        flops=lambda logits, *_: 20 * logits.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_filter_samples,
        dtypes=FLOATS,
        valid_values=lambda *_: _VALID_VALUES,
    ),
)
