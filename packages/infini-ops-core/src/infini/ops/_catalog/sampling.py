"""Top-k and top-p sampling.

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
from infini.ops._catalog.common.philox import halves, philox
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_floating,
    require_indices,
    require_real,
    require_shape,
)
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Residence,
    Result,
    Run,
    output,
)
from infini.ops.declare._declaration import REQUIRED
from infini.ops.declare._dtypes import as_signed, is_integral, widen
from infini.ops.declare._sizes import bucket

_INTEGERS = ("top_k", "seed", "offset")


def _check_operand(name: str, value: Any, counts: tuple[int, ...]) -> None:
    if isinstance(value, Tensor):
        is_wrong = value.is_complex() or (name in _INTEGERS and not is_integral(value.dtype))
        if value.dim() > 1 or value.numel() not in counts:
            raise ArgumentValueError(
                f"`{name}` must have one value, or one per row, but has shape {list(value.shape)}"
            )
    else:
        require_real(**{name: value})
        is_wrong = name in _INTEGERS and isinstance(value, float)
    if is_wrong:
        raise ArgumentTypeError(f"`{name}` must be {'an integer' if name in _INTEGERS else 'real'}")


def _infer(
    logits: Tensor,
    top_k: Any,
    top_p: Any,
    indices: Tensor | None,
    filter_apply_order: str,
    deterministic: bool,
    check_nan: bool,
    seed: Any,
    offset: Any,
    out: Tensor | None,
    temperature: Any,
) -> tuple[Result]:
    require_floating("logits", logits)
    require_shape("logits", logits, "rows", "vocabulary")
    require_choice("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    if indices is not None:
        require_indices("indices", indices, "draws")
    if logits.shape[1] == 0:
        raise ArgumentValueError("`logits` has no token to draw")
    draws = (logits if indices is None else indices).shape[0]
    for name, value in (
        ("top_k", top_k),
        ("top_p", top_p),
        ("seed", seed),
        ("offset", offset),
        ("temperature", temperature),
    ):
        _check_operand(name, value, (1, logits.shape[0], draws))
    is_wide = out is not None and out.dtype is torch.int64
    return (Result((draws,), torch.int64 if is_wide else torch.int32),)


def _kept(scores: Tensor, top_k: Tensor, top_p: Tensor, is_joint: bool) -> Tensor:
    """Tokens that tie are kept or dropped together. The highest score is 0."""
    ordered, vocabulary = scores.sort(-1, descending=True).values, scores.shape[1]
    top_k = torch.where(top_k > 0, top_k, vocabulary).clamp_(max=vocabulary)
    in_top_k = ordered >= ordered.gather(1, top_k.expand(len(scores), 1) - 1)
    mass = (ordered.exp() if is_joint else ordered.exp() * in_top_k).cumsum(-1)
    in_top_p = (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p >= 1)
    last = (in_top_k[:, 1:] & in_top_p).sum(-1, keepdim=True)
    return scores >= ordered.gather(1, last)


def _noise(seed: Tensor, offset: Tensor, scores: Tensor) -> Tensor:
    draws, vocabulary = scores.shape
    groups = torch.arange(-(-vocabulary // 4), device=scores.device)
    rows = torch.arange(draws, device=scores.device)[:, None]
    words = torch.stack(philox([groups, rows, *halves(offset)], halves(seed)), -1)
    # 23 bits, so that each midpoint is exact in fp32.
    uniform = ((words.flatten(1)[:, :vocabulary] >> 9).to(scores.dtype) + 0.5) / (1 << 23)
    return uniform.log_().neg_().log_().neg_()


def _reference(
    logits: Tensor,
    top_k: Any,
    top_p: Any,
    indices: Tensor | None,
    filter_apply_order: str,
    deterministic: bool,
    check_nan: bool,
    seed: Any,
    offset: Any,
    out: Tensor,
    temperature: Any,
) -> tuple[Tensor]:
    if check_nan and logits.isnan().any():
        raise ValueError("`logits` holds NaN")
    scores = widen(logits if indices is None else take_rows(logits, indices, "indices")[0])

    def column(value: Any, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            if dtype is torch.int64:
                value = as_signed(value, dtype)
            return torch.full((1, 1), value, dtype=dtype, device=logits.device)
        values = value.to(logits.device).to(dtype).reshape(-1, 1)
        if indices is not None and len(values) == len(logits):
            return take_rows(values, indices, "indices")[0]
        return values

    if seed is None:  # From torch's generator for the device, which a graph advances on replay.
        seed = torch.randint(-(1 << 63), (1 << 63) - 1, (1,), device=logits.device)
    scores = scores.nan_to_num(-math.inf, math.inf, -math.inf)
    peak, greedy = scores.amax(-1, keepdim=True), scores.argmax(-1)
    heat = column(temperature, scores.dtype)
    is_random = (heat > 0) & (peak > -math.inf)
    scores = torch.where(scores == peak, 0, (scores - peak) / heat.where(is_random, 1))
    scores = scores.nan_to_num_(-math.inf, neginf=-math.inf)
    limits = column(top_k, torch.int64), column(top_p, scores.dtype)
    kept = _kept(scores, *limits, filter_apply_order == "joint")
    scores += _noise(
        column(seed, torch.int64), column(0 if offset is None else offset, torch.int64), scores
    )
    return (torch.where(is_random[:, 0], scores.masked_fill_(~kept, -math.inf).argmax(-1), greedy),)


def _valid_values(
    generator: torch.Generator, logits: Tensor, top_k: Any, top_p: Any, indices: Any, *_: Any
) -> dict[str, Any]:
    values = {"top_k": 50, "top_p": 0.9, "temperature": 1, "seed": 1, "offset": 2}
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


def _per_row(name: str, default: Any = REQUIRED, **fields: Any) -> Parameter:
    return Parameter(name, Kind.OPERAND, default, residence=Residence.HOST_TOO, **fields)


DECLARATIONS = (
    Declaration(
        "top_k_top_p_sampling_from_logits",
        "a token for each row of `logits`, drawn from its `top_k` and `top_p` likeliest",
        (
            Parameter("logits"),
            _per_row("top_k", none_means=0, trials=(50, 0, 3)),
            _per_row("top_p", none_means=1.0, trials=(0.9, 0.5, 1)),
            Parameter("indices", default=None),
            Parameter("filter_apply_order", Kind.TEXT, "top_k_first"),
            Parameter("deterministic", Kind.FLAG, True),
            Parameter("check_nan", Kind.FLAG, False),
            _per_row("seed", None, trials=(1, 5 << 32, -7)),
            _per_row("offset", None, trials=(0, 9, 1 << 32)),
            output(),
            _per_row(
                "temperature", 1, none_is_default=True, keyword_only=True, trials=(1, 2, 1, 0)
            ),
        ),
        infer=_infer,
        reference=_reference,
        sizes=lambda logits, *rest: {"draws": bucket(len(rest[-2])), "width": logits.shape[1]},
        flops=lambda logits, *rest: 50 * len(rest[-2]) * logits.shape[1],
        accuracy=Accuracy.EXACT,
        samples=_samples,
        details="`indices` names the rows to draw from. It is int32, unless `out` is int64.",
        eager=_eager,
        substitutes=lambda *arguments: {"seed": 1} if arguments[7] is None else {},
        valid_values=_valid_values,
    ),
)
