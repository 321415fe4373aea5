"""mcoplib's routers. They read dense rows, and promise nothing for NaN."""

import torch

from mcoplib._C import dense, kernel

_PLAIN = (
    "Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    "Tensor gating_output, bool renormalize, Tensor? bias"
)


def _best(keys, count):
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _scores(score, logits, bias):
    dense(logits, *[bias] * (bias is not None))
    assert (logits.dtype, logits.isfinite().all()) == (torch.float32, True)
    scores = score(logits.double()).float()
    return scores, scores if bias is None else scores + bias


def _choose(score, weights, ids, sources, logits, renormalize, bias):
    dense(ids, sources)
    assert ids.dtype == torch.int32
    scores, keys = _scores(score, logits, bias)
    chosen = scores.gather(1, ids.copy_(_best(keys, ids.shape[1])).long())
    weights.copy_(chosen / chosen.sum(1, keepdim=True) if renormalize else chosen)


@kernel("_moe_C", _PLAIN)
def topk_softmax(*arguments):
    _choose(lambda logits: logits.softmax(1), *arguments)


@kernel("_moe_C", _PLAIN)
def topk_sigmoid(*arguments):
    _choose(torch.sigmoid, *arguments)


@kernel(
    "_moe_C",
    "Tensor scores, int n_group, int topk_group, int topk, bool renormalize, "
    "float routed_scaling_factor, Tensor bias, int scoring_func",
    "(Tensor, Tensor)",
)
def grouped_topk(logits, groups, kept, topk, renormalize, factor, bias, scoring_func):
    assert (scoring_func, max(groups, topk) <= 32) == (1, True)
    scores, keys = _scores(torch.sigmoid, logits, bias)
    keys = keys.unflatten(1, (groups, -1))
    is_dropped = torch.ones_like(keys[..., 0], dtype=torch.bool)
    is_dropped.scatter_(1, _best(keys.topk(2).values.sum(2), kept), False)
    ids = _best(keys.masked_fill(is_dropped[..., None], -torch.inf).flatten(1), topk)
    weights = scores.gather(1, ids)
    total = weights.sum(1, keepdim=True) + 1e-20 if renormalize else 1
    return weights / total * factor, ids.int()
