"""Penalties before a draw, and log-probabilities after it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_floating, require_indices, require_shape
from infini.ops._catalog.sampling import settings
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Make, Parameter, Result, bucket, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen

_PENALTIES = (
    Parameter("logits", in_place=True),
    *map(Parameter, ("prompt_tokens", "output_tokens")),
    settings.per_row("presence", 0, trials=(0.5, 0)),
    settings.per_row("frequency", 0, trials=(0.25, -1)),
    settings.per_row("repetition", 1, trials=(1.5, 0.5)),
    output(),
)


def check_logits(logits: Tensor, **tokens: Tensor) -> None:
    require_floating("logits", logits)
    require_shape("logits", logits, "rows", "vocabulary")
    if logits.shape[1] == 0:
        raise ArgumentValueError("`logits` has no token to draw")
    for name, ids in tokens.items():
        require_indices(name, ids, logits.shape[0], "tokens")


def _infer_penalized(*values: Any) -> tuple[Result]:
    a = named(_PENALTIES, values)
    check_logits(a.logits, prompt_tokens=a.prompt_tokens, output_tokens=a.output_tokens)
    settings.check(a, _PENALTIES, a.logits.shape[0])
    return (Result(a.logits.shape, a.logits.dtype),)


def _penalized(logits: Tensor, prompt: Tensor, outputs: Tensor, *rest: Any) -> tuple[Tensor]:
    (rows, vocabulary), wide = logits.shape, widen(logits)

    def counts(tokens: Tensor) -> Tensor:
        places = tokens.long().where((tokens >= 0) & (tokens < vocabulary), vocabulary)
        totals = tokens.new_zeros((rows, vocabulary + 1), dtype=torch.int32)
        return totals.scatter_add_(1, places, torch.ones_like(places, dtype=torch.int32))[:, :-1]

    presence, frequency, repetition = (settings.Rows(wide).column(n, wide.dtype) for n in rest[:3])
    repeats = counts(outputs)
    damped = torch.where(wide > 0, wide / repetition, wide * repetition)
    wide = damped.where(counts(prompt) + repeats > 0, wide)
    return (wide.where(repeats == 0, wide - (frequency * repeats + presence)),)


def _penalty_samples(make: Make) -> Iterator[dict[str, Any]]:
    prompt, outputs = [[3, 3, 9], [0, -1, 5]], [[3, 4, 4, 4], [9, 9, 8, 0]]
    for presence in (0.5, make(2).float()):
        yield {
            "logits": make(2, 9),
            "prompt_tokens": indexing.integers(make, prompt),
            "output_tokens": indexing.integers(make, outputs, torch.int64),
            "presence": presence,
            "frequency": 0.25,
            "repetition": 1.3,
        }


def _infer_logprobs(logits: Tensor, token_ids: Tensor, _: Any) -> tuple[Result]:
    check_logits(logits, token_ids=token_ids)
    return (Result(token_ids.shape, torch.promote_types(logits.dtype, torch.float32)),)


def _logprobs(logits: Tensor, token_ids: Tensor, _: Any) -> tuple[Tensor]:
    is_valid = (token_ids >= 0) & (token_ids < logits.shape[1])
    indexing.require(is_valid, f"`token_ids` must be from 0 to {logits.shape[1] - 1}")
    chosen = widen(logits).log_softmax(1).gather(1, token_ids.long() * is_valid)
    return (chosen.where(is_valid, -math.inf),)


def row_sizes(logits: Tensor, *_: Any) -> dict[str, int]:
    return {"rows": bucket(len(logits)), "width": logits.shape[1]}


DECLARATIONS = (
    Declaration(
        "apply_penalties",
        "`logits`, lowered for the tokens that each row has seen",
        _PENALTIES,
        infer=_infer_penalized,
        reference=_penalized,
        samples=_penalty_samples,
        dtypes=FLOATS,
        details=(
            "A token in either list has its logit divided by `repetition`, or multiplied unless "
            "it is positive. One that is `n` times in `output_tokens` then loses "
            "`frequency * n + presence`. An id outside the vocabulary is padding."
        ),
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
    ),
    Declaration(
        "compute_token_logprobs",
        "the log-softmax of each row of `logits` at its `token_ids`, in at least fp32",
        (Parameter("logits"), Parameter("token_ids"), output()),
        infer=_infer_logprobs,
        reference=_logprobs,
        samples=lambda make: [
            {"logits": 3 * make(2, width), "token_ids": indexing.integers(make, ids)}
            for width, ids in ((5, [[0, 4, 1], [2, 2, 3]]), (5000, [[4999], [0]]))
        ],
        dtypes=FLOATS,
        accuracy=Accuracy.POINTWISE,
        sizes=row_sizes,
        valid_values=lambda generator, logits, ids, _: {
            "token_ids": indexing.random_indices(generator, logits.shape[1], ids)
        },
    ),
)
