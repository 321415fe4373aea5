"""The choice of a token's experts, a token to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import narrow, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

_MOST_EXPERTS = 4096
_ROLES = ("scores", "bias", "is_padding", "factor", "weights", "ids", "sources")
_FACTOR, _SOURCES = "routed_scaling_factor", "token_expert_indices"
_NAMES = {
    "topk_softmax": (
        *("gating_output", "bias", "is_padding", None),
        *("topk_weights", "topk_indices", _SOURCES),
    ),
    "topk_sigmoid": (
        *("gating_output", "e_score_correction_bias", "is_padding", _FACTOR),
        *("topk_weights", "topk_ids", _SOURCES),
    ),
    "grouped_topk": ("scores", "bias", None, _FACTOR, "topk_values", "topk_indices", None),
}


@jit
def _first_best(keys: tl.tensor, is_free: tl.tensor, lane: tl.tensor) -> tl.tensor:
    best = tl.max(tl.where(is_free, keys, -float("inf")), 0)
    return tl.min(tl.where(is_free & (keys == best), lane, lane.shape[0]), 0)


@jit
def _without_nan(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == keys, keys, -float("inf"))


@jit
def _in_best_groups(
    keys: tl.tensor, lane: tl.tensor, like: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """`sizes` count the experts, the groups, and those to keep."""
    size = (sizes[0] // sizes[1]).to(tl.int32)
    group, sums = lane // size, keys
    for index in range(sizes[1]):
        is_member = group == index
        total = tl.max(tl.where(is_member, keys, -float("inf")), 0)
        is_rest = is_member & (lane != _first_best(keys, is_member, lane))
        total += tl.where(size > 1, tl.max(tl.where(is_rest, keys, -float("inf")), 0), 0.0)
        sums = tl.where(is_member, total, sums)
    sums, is_free = _without_nan(widen(narrow(sums, like))), lane < sizes[0]
    for _ in range(sizes[2]):
        is_free &= group != _first_best(sums, is_free, lane) // size
    return tl.where(is_free, -float("inf"), keys)


@jit
def choose_experts(
    scores: tl.tensor,
    bias: tl.tensor,
    is_padding: tl.tensor,
    factor: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    sources: tl.tensor,
    scores_strides: tl.tuple,
    bias_strides: tl.tuple,
    is_padding_strides: tl.tuple,
    weights_strides: tl.tuple,
    ids_strides: tl.tuple,
    sources_strides: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    SCORING: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With groups, `sizes` goes on past the experts, and keys are rounded like `scores`."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    exists = lane < sizes[0]
    given = widen(tl.load(scores + token * scores_strides[0] + lane * scores_strides[1], exists, 0))
    score = given
    if SCORING == "softmax":
        given = tl.where(exists, given, -float("inf"))
        score = tl.exp(given - tl.max(given, 0))
        score /= tl.sum(score, 0)
    elif SCORING == "sigmoid":
        score = 1 / (1 + tl.exp(-given))
    added = tl.zeros((WIDTH,), tl.float32)
    if bias is not None:
        added = widen(tl.load(bias + lane * bias_strides[0], exists, 0))
    if len(sizes) == 1:
        score = tl.where(score == score, score, 0.0)
        keys = _without_nan(score + added)
    else:
        is_finite = tl.abs(given) < float("inf")
        score = tl.where(is_finite, widen(narrow(score, scores)), 0.0)
        keys = widen(narrow(score + widen(narrow(added, scores)), scores))
        keys = tl.where(is_finite, _without_nan(keys), -float("inf"))
        keys = _in_best_groups(keys, lane, scores, sizes)

    rank = tl.full((WIDTH,), -1, tl.int64)
    for place in range(count):
        rank = tl.where(lane == _first_best(keys, exists & (rank < 0), lane), place, rank)
    is_chosen = rank >= 0
    if RENORMALIZES:
        total = tl.sum(tl.where(is_chosen, score, 0.0), 0)
        score /= tl.where(total > 0, total, 1.0) if len(sizes) == 1 else total + 1e-20
    if factor is not None:
        score *= factor
    chosen = lane
    if is_padding is not None:
        chosen = tl.where(tl.load(is_padding + token * is_padding_strides[0]), -1, lane)
    tl.store(weights + token * weights_strides[0] + rank * weights_strides[1], score, is_chosen)
    tl.store(ids + token * ids_strides[0] + rank * ids_strides[1], chosen, is_chosen)
    if sources is not None:
        places = sources + token * sources_strides[0] + rank * sources_strides[1]
        tl.store(places, rank * tl.num_programs(0) + token, is_chosen)


def _launch(call: Call) -> Launch:
    names = dict(zip(_ROLES, _NAMES[call.operator], strict=True))
    tensors = {
        role: call[name] if name else None for role, name in names.items() if role != "factor"
    }
    strides = {f"{role}_strides": None if t is None else t.stride() for role, t in tensors.items()}
    tokens, experts = call.arguments[0].shape
    sizes, scoring = [experts], call.operator.removeprefix("topk_")
    if call.operator == "grouped_topk":
        sizes += [call["num_expert_group"], call["topk_group"]]
        scoring = "sigmoid" if call["scoring_func"] else "none"
    return Launch(
        (tokens,),
        **names,
        **strides,
        count=call[str(names["ids"])].shape[1],
        sizes=sizes,
        SCORING=scoring,
        RENORMALIZES=bool(call["renormalize"]),
        WIDTH=max(bucket(experts), 2),
    )


def _declines(call: Call) -> str | None:
    if call.arguments[0].shape[1] > _MOST_EXPERTS:
        return f"it takes up to {_MOST_EXPERTS} experts"
    return planning.declines_dtypes(call, *map(str, _NAMES[call.operator][:2]))


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        choose_experts,
        _launch,
        lambda call: [Options(1, 1, {})],
        lambda call: (),
        _declines,
        unmeasured=True,
    )
    for name in _NAMES
]
