"""Embeddings of tokens, and of their positions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._errors import ArgumentIndexError, ArgumentValueError
from infini.ops._operators.checking import (
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._operators.declaration import (
    Accuracy,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    ShortForm,
    output,
)
from infini.ops._operators.dtypes import widen
from infini.ops._operators.indexing import (
    integers,
    put_rows,
    random_indices,
    shortened,
    take_rows,
    where_valid,
)
from infini.ops._operators.sizes import bucket


def _infer_embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, *_: Any
) -> tuple[Result]:
    require_indices("input", input)
    require_shape("weight", weight, "rows", "width")
    rows, width = weight.shape
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ArgumentIndexError(f"`padding_idx` {padding_idx} is not a row of `weight`")
    if max_norm is not None:
        require_floating("weight", weight)
    return (Result((*input.shape, width), weight.dtype),)


def look_up(input: Tensor, weight: Tensor) -> Tensor:
    rows, is_valid = take_rows(weight, input, "input")
    return where_valid(is_valid, rows, 0)


def limit_norms(input: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    """Of the rows in use, in place, as torch does."""
    indices = input.flatten()
    rows, is_valid = take_rows(weight, indices, "input")
    norms = torch.linalg.vector_norm(widen(rows), norm_type, -1, keepdim=True)
    rows = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(weight.dtype)
    keep = torch.ones_like(indices, dtype=torch.bool) if is_valid is None else is_valid
    put_rows(weight[:, None, None], indices, torch.zeros_like(indices), rows[:, None], keep)


def _embedding_reference(
    input: Tensor, weight: Tensor, padding_idx: Any, max_norm: Any, norm_type: float, *_: Any
) -> tuple[Tensor, ...]:
    if max_norm is None:
        return (look_up(input, weight),)
    weight = weight.clone()
    limit_norms(input, weight, max_norm, norm_type)
    return weight, look_up(input, weight)


def _embedding_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"input": integers(make, [3, 0, 3, 6]), "weight": make(7, 577)}
    yield {"input": integers(make, 1), "weight": make(2, 1), "padding_idx": 1}
    yield {"input": integers(make, [[4, 1, 4], [0, 2, 2]], torch.int64), "weight": make(5, 64)}
    yield {"input": integers(make, [1, 1, 0]), "weight": make(4, 8), "max_norm": 1.5}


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


DECLARATIONS = (
    Declaration(
        "embedding",
        "the rows of `weight` at the indices in `input`",
        (
            Parameter("input"),
            Parameter("weight", mutated=True, only_with="max_norm"),
            Parameter("padding_idx", Kind.INTEGER, None),
            Parameter("max_norm", Kind.SETTING, None),
            Parameter("norm_type", Kind.SETTING, 2.0),
            Parameter("scale_grad_by_freq", Kind.FLAG, False),
            Parameter("sparse", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_embedding,
        reference=_embedding_reference,
        sizes=lambda input, weight, *_: {"tokens": bucket(input.numel()), "width": weight.shape[1]},
        flops=lambda *_: 0,
        accuracy=Accuracy.POINTWISE,
        samples=_embedding_samples,
        short_forms=(
            ShortForm(("input", "weight", "out")),
            ShortForm(("input", "weight", "padding_idx", "scale_grad_by_freq", "sparse", "out")),
        ),
        substitutes=lambda input, weight, *_: {"weight": shortened(weight)},
        valid_values=lambda generator, input, weight, *_: {
            "input": random_indices(generator, len(weight), input)
        },
    ),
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
        substitutes=lambda positions, query, key, cache, *_: {"cos_sin_cache": cache[:4096]},
        valid_values=_rotary_values,
    ),
)
