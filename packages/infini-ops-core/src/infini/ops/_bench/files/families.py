"""What the format means by each family's tensors and attributes, where a declaration cannot say."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from infini.ops._bench.files.keywords import Draft, Generated, SameAs, TensorSpec
from infini.ops._errors import ArgumentValueError
from infini.ops.declare._dtypes import is_integral

# Writers of cases list these for operators that lack them too.
_NEUTRAL = {"alpha": 1, "beta": 0}
_ALIASES = {"dim": "axis", "eps": "epsilon", "epsilon": "eps", "dtype": "to"}
_DEFAULTS = {"epsilon": 1e-6, "is_neox": True, "kv_cache_dtype": "auto", "seed": 0}
_GENERATED = {"max_seqlen_q": 1, "max_seqlen_k": 1, "top_k": 1, "top_p": 1.0}


def _binary(draft: Draft) -> None:
    draft.place_inputs()
    # The result of a division depends on whether its output holds integers.
    is_whole = draft.outputs and is_integral(draft.outputs[0].dtype or draft.dtype)
    if draft.declaration.name == "div" and is_whole and is_integral(draft.dtype):
        draft.keywords["rounding_mode"] = "trunc"


def _cast(draft: Draft) -> None:
    draft.place_inputs()
    if draft.outputs and draft.outputs[0].dtype:
        draft.keywords["dtype"] = draft.outputs[0].dtype
    elif "dtype" not in draft.attributes:
        raise ArgumentValueError("`config.outputs[0].dtype` is missing; give the dtype to cast to")


def _concat(draft: Draft) -> None:
    draft.keywords["tensors"] = list(map(draft.typed, draft.inputs))


def _matrix(draft: Draft) -> None:
    name, has_bias = draft.declaration.name, draft.take("has_bias")
    draft.place_inputs()
    keywords = draft.keywords
    if name == "gemm":
        keywords |= {"c": keywords.get("c", SameAs("y")), "beta": 0}
    elif factors := [p.name for p in draft.declaration.parameters if p.name in keywords]:
        a, b = factors[-2:] if name == "addmm" and len(factors) > 1 else [*factors, ""][:2]
        # `linear` takes `[N, K]`, and these files give `[K, N]`.
        swaps = {a: draft.flag("trans_a"), b: draft.flag("trans_b") != (name == "linear")}
        for factor in keywords.keys() & swaps:
            keywords[factor] = dataclasses.replace(keywords[factor], is_transposed=swaps[factor])
    if has_bias and has_bias.flag() and name != "linear":
        raise has_bias.refuse(f"false for `{name}`; `linear` takes a bias")
    if has_bias and not has_bias.flag():
        keywords.pop("bias", None)
    elif has_bias and "bias" not in keywords and (weight := keywords.get("weight")):
        columns = weight.shape[-2:][::-1] if weight.is_transposed else weight.shape[-2:]
        keywords["bias"] = TensorSpec(has_bias.path, shape=columns[:-1], dtype=weight.dtype)


def _transformer(draft: Draft) -> None:
    draft.place_inputs()
    keywords, names = draft.keywords, draft.declaration.positions
    for name in names.keys() - keywords.keys() if "::" not in draft.declaration.name else ():
        if name in _DEFAULTS:
            keywords[name] = _DEFAULTS[name]
        elif name in _GENERATED:
            keywords[name] = Generated(_GENERATED[name])
    if "head_size" in names and {"positions", "query", "cos_sin_cache"} <= keywords.keys():
        has_heads = len(keywords["query"].shape) > len(keywords["positions"].shape) + 1
        keywords["head_size"] = (1, *keywords["query" if has_heads else "cos_sin_cache"].shape)[-1]
    if "cache_seqlens" in names and "k" in keywords:
        keywords.setdefault("cache_seqlens", Generated(0))


_FAMILIES: dict[str, Callable[[Draft], None]] = {
    **dict.fromkeys(("add", "sub", "mul", "div"), _binary),
    "cast": _cast,
    "cat": _concat,
}


def keywords_of(draft: Draft) -> dict[str, Any]:
    names = {parameter.name for parameter in draft.declaration.parameters}
    for name in names & _ALIASES.keys():
        if name not in draft.attributes and (given := draft.take(_ALIASES[name])):
            draft.attributes[name] = given
    for name in _NEUTRAL.keys() - names:
        if draft.attributes.get(name) and draft.attributes[name].number() == _NEUTRAL[name]:
            del draft.attributes[name]
    usual = _matrix if draft.declaration.as_product else _transformer
    if draft.is_from_file or draft.declaration.name == "cat":
        _FAMILIES.get(draft.declaration.name, usual)(draft)
    else:
        _transformer(draft)
    draft.place_outputs()
    draft.place_attributes()
    return draft.finish()
