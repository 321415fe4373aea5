"""Verifies a draft model's tokens, so that they follow the target's distribution.

The rule is that of Leviathan et al. and Chen et al., 2023.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_floating, require_indices, require_shape
from infini.ops._catalog.sampling import settings
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Make, Parameter, Result, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen

_PARAMETERS = (
    *map(Parameter, ("draft_probs", "draft_token_ids", "target_probs")),
    *settings.STREAM,
    output(),
)


def _infer(*values: Any) -> tuple[Result]:
    a = named(_PARAMETERS, values)
    require_floating("draft_probs", a.draft_probs)
    require_floating("target_probs", a.target_probs)
    require_shape("draft_probs", a.draft_probs, "B", "drafts", "vocabulary")
    batch, count, vocabulary = a.draft_probs.shape
    if vocabulary == 0:
        raise ArgumentValueError("`draft_probs` has no token to draw")
    require_indices("draft_token_ids", a.draft_token_ids, batch, count)
    require_shape("target_probs", a.target_probs, batch, count + 1, vocabulary)
    settings.check(a, _PARAMETERS, batch)
    is_wide = a.out is not None and a.out.dtype is torch.int64
    return (Result((batch, count + 1), torch.int64 if is_wide else torch.int32),)


def _reference(drafts: Tensor, ids: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor]:
    (batch, count, vocabulary), (seed, offset, _) = drafts.shape, rest
    is_valid = (ids >= 0) & (ids < vocabulary)
    indexing.require(is_valid, f"`draft_token_ids` must be from 0 to {vocabulary - 1}")
    drafted = (ids.long() * is_valid)[..., None]
    q, p = (widen(probs.gather(2, drafted)[..., 0]) for probs in (drafts, targets))
    like = p.new_empty(()).expand(batch, vocabulary + count)
    waits, tests = settings.Rows(p).uniform(seed, offset, like).split([vocabulary, count], 1)
    accepted = ((tests * q < p) & is_valid).cumprod(1).sum(1)

    order = torch.arange(batch, device=ids.device)
    wanted = rest_of = widen(targets[order, accepted])
    if count:
        covered = drafts[order, accepted.clamp(max=count - 1)].where(accepted[:, None] < count, 0)
        rest_of = (wanted - covered).clamp_(min=0)
    # Only rounding, or a token that the draft could not have drawn, leaves nothing.
    chances = rest_of.where(rest_of.amax(1, keepdim=True) > 0, wanted).nan_to_num(0)
    last = (chances / -waits.log()).argmax(1, keepdim=True)
    ahead = torch.arange(count + 1, device=ids.device) - accepted[:, None]
    return (functional.pad(ids, (0, 1)).where(ahead < 0, last.where(ahead == 0, -1)),)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for count, vocabulary in ((3, 7), (1, 1000), (0, 4)):
        scores = make(5, count + 1, vocabulary)
        drafts = (scores[:, :count] + make(5, count, vocabulary) / 4).softmax(2)
        given = {"draft_probs": drafts, "draft_token_ids": drafts.argmax(2).int(), "seed": 3}
        yield given | {"target_probs": scores.softmax(2)}


DECLARATION = Declaration(
    "chain_speculative_sampling",
    "the drafted tokens that the target accepts, one of its own, and then -1",
    _PARAMETERS,
    infer=_infer,
    reference=_reference,
    samples=_samples,
    dtypes=FLOATS,
    details=(
        "They are `[B, n, vocabulary]`, `[B, n]` and `[B, n + 1, vocabulary]`. A token is accepted "
        "with chance `p / q`. At the first refusal one is drawn from `max(p - q, 0)`, and with "
        "none, from the target's last row."
    ),
    accuracy=Accuracy.EXACT,
    substitutes=lambda *arguments: {"seed": 1} if arguments[3] is None else {},
    valid_values=lambda generator, drafts, ids, *_: {
        "draft_token_ids": indexing.random_indices(generator, drafts.shape[2], ids)
    },
)
