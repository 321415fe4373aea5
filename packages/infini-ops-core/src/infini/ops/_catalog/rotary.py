"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import (
    integers,
    random_indices,
    take_rows,
    where_valid,
)
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    Work,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import bucket, stored_bytes


def _infer_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> tuple[Result, ...]:
    require_indices("positions", positions, *(["B", "S"] if positions.dim() > 1 else ["T"]))
    require_one_float_dtype(query=query, key=key)
    require_floating("cos_sin_cache", cos_sin_cache)
    require_shape("cos_sin_cache", cos_sin_cache, "positions", "rot_dim")
    width = cos_sin_cache.shape[1]
    if width % 2 or head_size < 1 or not 0 <= rope_dim_offset <= head_size - width:
        raise ArgumentValueError(
            f"the width of `cos_sin_cache`, {width}, must be even and fit in `head_size` "
            f"{head_size} from `rope_dim_offset` {rope_dim_offset}"
        )
    for name, tensor in (("query", query), ("key", key)):
        if tensor is not None and tensor.dim() > positions.dim() + 1:
            require_shape(name, tensor, *positions.shape, "heads", head_size)
        elif tensor is not None:
            require_shape(name, tensor, *positions.shape, "heads * head_size")
            if tensor.shape[-1] % head_size:
                raise ArgumentValueError(
                    f"`head_size` {head_size} does not divide the width of `{name}`, "
                    f"{tensor.shape[-1]}"
                )
    return ()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int = 0) -> Tensor:
    """A wide copy of `[..., heads, size]`, turned by the angles in `[..., pairs]`."""
    turned, pairs = widen(heads).clone(), cos.shape[-1]
    part = turned[..., offset : offset + 2 * pairs]
    x, y = (part[..., ::2], part[..., 1::2]) if interleaved else part.tensor_split([pairs], -1)
    cos, sin = (angles.to(turned.dtype).unsqueeze(-2) for angles in (cos, sin))
    new_x = x * cos - y * sin
    y.mul_(cos).add_(x * sin)
    x.copy_(new_x)
    return turned


def _rotary_reference(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> tuple[Tensor, ...]:
    angles, is_valid = take_rows(cos_sin_cache, positions, "positions")
    cos, sin = widen(angles).tensor_split(2, -1)
    results = []
    for tensor in (query,) if key is None else (query, key):
        count = tensor.shape[positions.dim() :].numel() // head_size
        heads = tensor.reshape(*positions.shape, count, head_size)
        turned = rotate(heads, cos, -sin if inverse else sin, not is_neox, rope_dim_offset)
        results.append(where_valid(is_valid, turned, heads).reshape(tensor.shape))
    return tuple(results)


def _rotary_sizes(positions: Tensor, query: Tensor, key: Any, cache: Tensor, *_: Any) -> Any:
    widths = [0 if t is None else t.shape[positions.dim() :].numel() for t in (query, key)]
    return {
        "tokens": bucket(positions.numel()),
        "q": widths[0],
        "k": widths[1],
        "rot": cache.shape[1],
    }


def _rotary_values(
    generator: torch.Generator, positions: Tensor, query: Any, key: Any, cache: Tensor, *_: Any
) -> dict[str, Tensor]:
    """True angles, so that timing runs do not drive the heads to infinity."""
    angles = 6 * torch.rand(cache.shape[1] // 2, generator=generator, device="cpu")
    angles = angles * torch.arange(1, len(cache) + 1, device="cpu")[:, None]
    return {
        "positions": random_indices(generator, len(cache), positions),
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1),
    }


def _rotary_samples(make: Make) -> Iterator[dict[str, Any]]:
    for is_neox in (True, False):
        yield {
            "positions": integers(make, [5, 0, 9], torch.int64),
            "query": make(3, 4 * 64),
            "key": make(3, 2 * 64),
            "cos_sin_cache": make(10, 64),
            "head_size": 64,
            "is_neox": is_neox,
        }
        yield {
            "positions": integers(make, [[1, 2, 3], [6, 6, 0]]),
            "query": make(2, 3, 5, 11),
            "key": make(2, 3, 1, 11) if is_neox else None,
            "cos_sin_cache": make(7, 6).float(),
            "head_size": 11,
            "is_neox": is_neox,
            "rope_dim_offset": 4,
            "inverse": True,
        }


def _eager(call: Call) -> Run | None:
    positions, query, key, cache, head_size, is_neox, offset, inverse = call.arguments
    if not is_neox or offset or inverse:
        return None

    def run(*_: Any) -> None:
        cos, sin = cache[positions].unsqueeze(-2).chunk(2, -1)
        for tensor in (query,) if key is None else (query, key):
            heads = tensor.view(*positions.shape, -1, head_size)[..., : cache.shape[1]]
            x, y = heads.chunk(2, -1)
            heads.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], -1))

    return run


def _work(call: Call) -> Work:
    positions, query, key, cache = call.arguments[:4]
    turned = stored_bytes(query, key) * cache.shape[1] // call["head_size"]
    return Work(6 * query.numel(), 2 * turned + stored_bytes(positions, cache[: positions.numel()]))


DECLARATIONS = (
    Declaration(
        "rotary_embedding",
        "the rotation of each head of `query` and `key` by its position, in place",
        (
            Parameter("positions"),
            Parameter("query", mutated=True),
            Parameter("key", nullable=True, mutated=True),
            Parameter("cos_sin_cache"),
            Parameter("head_size", Kind.INTEGER),
            Parameter("is_neox", Kind.FLAG),
            Parameter("rope_dim_offset", Kind.INTEGER, 0),
            Parameter("inverse", Kind.FLAG, False),
        ),
        infer=_infer_rotary,
        reference=_rotary_reference,
        sizes=_rotary_sizes,
        flops=lambda positions, query, *_: 6 * query.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_rotary_samples,
        details=(
            "It is vLLM's. `positions` is `[T]` or `[B, S]`. `query` and `key` end in "
            "`heads * head_size` or `heads, head_size`, and `key` may be `None`. A cache row is "
            "cosines then sines, in any float dtype. `inverse` negates the sines."
        ),
        work=_work,
        eager=_eager,
        substitutes=lambda positions, query, key, cache, *_: {"cos_sin_cache": cache[:4096]},
        valid_values=_rotary_values,
    ),
)
