"""All that lies between a decoder's first products and its attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.indexing import integers, shortened, shuffled
from infini.ops._catalog.common.requirements import (
    require_indices,
    require_one_float_dtype,
    require_real,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always, shared_gradients
from infini.ops._catalog.kv_cache import write_caches
from infini.ops._catalog.norm import EPS, WEIGHT_OFFSET, scaled_rms_norm
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Kind, Make, Parameter, Result, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import bucket

_PARAMETERS = (
    *map(Parameter, ("query", "key", "cos", "sin")),
    Parameter("interleaved", Kind.FLAG, False),
    Parameter("query_weight", default=None),
    Parameter("key_weight", default=None),
    EPS,
    WEIGHT_OFFSET,
    Parameter("value", default=None),
    Parameter("slot_mapping", default=None),
    Parameter("key_cache", default=None, mutated=True),
    Parameter("value_cache", default=None, mutated=True),
    output("query_out"),
    output("key_out"),
)
_FLOATS = [p.name for p in _PARAMETERS if p.kind is Kind.TENSOR and p.name != "slot_mapping"]


def _infer(*values: Any) -> tuple[Result, ...]:
    a = named(_PARAMETERS, values)
    require_one_float_dtype(**{name: getattr(a, name) for name in _FLOATS})
    require_real(eps=a.eps)
    require_shape("query", a.query, "B", "S", "heads", "D")
    batch, tokens, _, depth = a.query.shape
    require_shape("key", a.key, batch, tokens, "kv_heads", depth)
    is_shared = a.cos.dim() > 0 and a.cos.shape[0] == 1
    require_shape("cos", a.cos, 1 if is_shared else batch, tokens, "rot_dim")
    require_shape("sin", a.sin, *a.cos.shape)
    if a.cos.shape[2] % 2 or a.cos.shape[2] > depth:
        raise ArgumentValueError(
            f"the width of `cos`, {a.cos.shape[2]}, must be even and fit in a head of {depth}"
        )
    for name in ("query_weight", "key_weight"):
        if getattr(a, name) is not None:
            require_shape(name, getattr(a, name), depth)
    absent = [t is None for t in (a.value, a.slot_mapping, a.key_cache, a.value_cache)]
    if not any(absent):
        require_shape("value", a.value, *a.key.shape)
        require_indices("slot_mapping", a.slot_mapping, batch * tokens)
        require_shape("key_cache", a.key_cache, "blocks", "block_size", *a.key.shape[2:])
        require_shape("value_cache", a.value_cache, *a.key_cache.shape)
    elif not all(absent):
        raise ArgumentValueError("pass all of `value`, `slot_mapping` and the two caches, or none")
    return Result(a.query.shape, a.query.dtype), Result(a.key.shape, a.key.dtype)


def _turned(a: Any, heads: Tensor, weight: Tensor | None) -> Tensor:
    wide = (
        widen(heads) if weight is None else scaled_rms_norm(heads, weight, a.eps, a.weight_offset)
    )
    width = a.cos.shape[2]
    part = wide[..., :width]
    if a.interleaved:
        partners = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    turned = part * a.cos[:, :, None] + partners * a.sin[:, :, None]
    return turned if width == wide.shape[3] else torch.cat([turned, wide[..., width:]], -1)


def _turn_and_cache(a: Any, *caches: Tensor) -> tuple[Tensor, Tensor]:
    query, key = _turned(a, a.query, a.query_weight), _turned(a, a.key, a.key_weight)
    if a.value is not None:
        rows = key.to(a.key.dtype).flatten(0, 1), a.value.flatten(0, 1)
        write_caches(*rows, a.slot_mapping, None, None, "auto", *caches)
    return query, key


def _reference(*values: Any) -> tuple[Tensor, ...]:
    a = named(_PARAMETERS, values)
    caches = [] if a.value is None else [a.key_cache.clone(), a.value_cache.clone()]
    return *caches, *_turn_and_cache(a, *caches)


def _direct(*values: Any) -> None:
    a = named(_PARAMETERS, values)
    query, key = _turn_and_cache(a, a.key_cache, a.value_cache)
    a.query_out.copy_(query)
    a.key_out.copy_(key)


def _gradients(grads: Any, _: Any, __: Any, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    """The transposed rotation is one too, in which each element has its partner's sine, negated."""
    pairs = sin.unflatten(2, (-1, 2)).flip(3) if rest[0] else sin.unflatten(2, (2, -1)).flip(2)
    return ops.fused_rotary(grads[0], grads[1], cos, -pairs.flatten(2), rest[0])


def _substitutes(*values: Any) -> dict[str, Tensor]:
    a = named(_PARAMETERS, values)
    if a.value is None:
        return {}
    key_cache = shortened(a.key_cache, len(a.slot_mapping))[: len(a.slot_mapping)]
    return {"key_cache": key_cache, "value_cache": a.value_cache[: len(key_cache)]}


def _valid_values(generator: torch.Generator, *values: Any) -> dict[str, Tensor]:
    a = named(_PARAMETERS, values)
    if a.value is None:
        return {}
    slots = torch.full((len(a.slot_mapping),), -1, device="cpu")
    chosen = shuffled(generator, a.key_cache.shape[:2].numel())[: len(slots)]
    slots[: len(chosen)] = chosen
    return {"slot_mapping": slots}


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def operands(batch: int, tokens: int, depth: int, *angles: int) -> dict[str, Any]:
        heads = {"query": make(batch, tokens, 5, depth), "key": make(batch, tokens, 2, depth)}
        return heads | {name: make(angles[0], tokens, angles[1]) for name in ("cos", "sin")}

    def cached(batch: int, depth: int, slots: list[int]) -> dict[str, Any]:
        caches = {name: make(3, 4, 2, depth) for name in ("key_cache", "value_cache")}
        value = make(batch, len(slots) // batch, 2, depth)
        return caches | {"value": value, "slot_mapping": integers(make, slots, torch.int64)}

    yield operands(2, 19, 64, 1, 64)
    yield operands(2, 3, 80, 2, 32) | {"key_weight": make(80), "eps": 0.5}
    yield operands(1, 2, 96, 1, 40) | {"interleaved": True, "query_weight": make(96)}
    yield operands(2, 2, 7, 2, 6) | cached(2, 7, [11, 0, 5, 6])
    for depth, offset in ((128, 0.0), (256, 1.0)):
        norms = {"query_weight": make(depth), "key_weight": make(depth), "weight_offset": offset}
        yield operands(3, 1, depth, 3, depth) | norms | cached(3, depth, [9, -1, 2])


DECLARATIONS = (
    Declaration(
        "fused_rotary",
        "`query` and `key`, normalised and rotated, and writes that key and `value` to the caches",
        _PARAMETERS,
        infer=_infer,
        reference=_reference,
        samples=_samples,
        details=(
            "Heads are `[B, S, heads, D]`. One with a weight first goes through `rms_norm`. `cos` "
            "and `sin` are transformers': `[B or 1, S, rot_dim]`, with a value for each element "
            "that turns. The caches are optional, and as for `reshape_and_cache_flash`."
        ),
        family="rotary",
        accuracy=Accuracy.POINTWISE,
        sizes=lambda query, key, cos, *_: {
            "tokens": bucket(query.shape[:2].numel()),
            "heads": f"{query.shape[2]}/{key.shape[2]}",
            "d": query.shape[3],
            "rot": cos.shape[2],
        },
        direct=always(_direct),
        flops=lambda query, key, *_: 7 * (query.numel() + key.numel()),
        substitutes=_substitutes,
        valid_values=_valid_values,
        gradients=shared_gradients(_gradients, ("query", "key"), "cos", "sin"),
        gradient_excludes=("query_weight", "key_weight", "value"),
    ),
)
