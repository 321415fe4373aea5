"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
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
from infini.ops._catalog.common.shorthand import added
from infini.ops._errors import ArgumentValueError, UnsupportedError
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

_AXES = 3
_PARAMETERS = (
    Parameter("positions"),
    Parameter("query", mutated=True),
    Parameter("key", nullable=True, mutated=True),
    Parameter("cos_sin_cache"),
    Parameter("head_size", Kind.INTEGER),
    Parameter("is_neox", Kind.FLAG),
    Parameter("rope_dim_offset", Kind.INTEGER, 0),
    Parameter("inverse", Kind.FLAG, False),
    added("mrope_section", Kind.INTEGERS),
    added("mrope_interleaved", Kind.FLAG, False),
)


def _infer_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
    mrope_section: Sequence[int] | None,
    mrope_interleaved: bool,
) -> tuple[Result, ...]:
    axes = [] if mrope_section is None else [_AXES]
    is_batched = positions.dim() > len(axes) + 1
    require_indices("positions", positions, *axes, *(["B", "S"] if is_batched else ["T"]))
    tokens = positions.shape[len(axes) :]
    require_one_float_dtype(query=query, key=key)
    require_floating("cos_sin_cache", cos_sin_cache)
    require_shape("cos_sin_cache", cos_sin_cache, "positions", "rot_dim")
    width = cos_sin_cache.shape[1]
    if width % 2 or head_size < 1 or not 0 <= rope_dim_offset <= head_size - width:
        raise ArgumentValueError(
            f"the width of `cos_sin_cache`, {width}, must be even and fit in `head_size` "
            f"{head_size} from `rope_dim_offset` {rope_dim_offset}"
        )
    if mrope_section is not None:
        if (
            len(mrope_section) != _AXES
            or min(mrope_section) < 0
            or sum(mrope_section) != width // 2
        ):
            raise ArgumentValueError(
                f"`mrope_section` must be 3 sizes that sum to {width // 2}, not {mrope_section}"
            )
    elif mrope_interleaved:
        raise ArgumentValueError("`mrope_interleaved` needs `mrope_section`")
    for name, tensor in (("query", query), ("key", key)):
        if tensor is not None and tensor.dim() > len(tokens) + 1:
            require_shape(name, tensor, *tokens, "heads", head_size)
        elif tensor is not None:
            require_shape(name, tensor, *tokens, "heads * head_size")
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


def _by_axis(angles: Tensor, section: Sequence[int], is_interleaved: bool) -> Tensor:
    """Each frequency from the axis that it follows, out of `[3, ..., rot_dim]`."""
    pair = torch.arange(angles.shape[-1], device=angles.device) % max(sum(section), 1)
    if is_interleaved:
        second, third = ((pair % 3 == axis) & (pair < 3 * section[axis]) for axis in (1, 2))
    else:
        second, third = pair >= section[0], pair >= section[0] + section[1]
    return torch.where(third, angles[2], torch.where(second, angles[1], angles[0]))


def _rotary_reference(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
    mrope_section: Sequence[int] | None,
    mrope_interleaved: bool,
) -> tuple[Tensor, ...]:
    angles, is_valid = take_rows(cos_sin_cache, positions, "positions")
    if mrope_section is not None:
        angles, positions = _by_axis(angles, mrope_section, mrope_interleaved), positions[0]
        is_valid = None if is_valid is None else is_valid.all(0)
    cos, sin = widen(angles).tensor_split(2, -1)
    results = []
    for tensor in (query,) if key is None else (query, key):
        count = tensor.shape[positions.dim() :].numel() // head_size
        heads = tensor.reshape(*positions.shape, count, head_size)
        turned = rotate(heads, cos, -sin if inverse else sin, not is_neox, rope_dim_offset)
        results.append(where_valid(is_valid, turned, heads).reshape(tensor.shape))
    return tuple(results)


class _Rotated(torch.autograd.Function):
    """A copy of some heads, rotated. Its gradient is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, positions: Tensor, cache: Tensor, settings: Any) -> Tensor:
        ctx.save_for_backward(positions, cache)
        ctx.settings = settings | {"inverse": not settings["inverse"]}
        heads = heads.clone()
        ops.rotary_embedding(positions, heads, None, cache, **settings)
        return heads

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _rotated(grad, *ctx.saved_tensors, ctx.settings), None, None, None


_rotated: Any = _Rotated.apply


def _recorded(positions: Tensor, query: Tensor, key: Any, cache: Tensor, *rest: Any) -> None:
    if cache.requires_grad:
        raise UnsupportedError("`rotary_embedding`: `cos_sin_cache` gets no gradient; detach it")
    settings = {p.name: value for p, value in zip(_PARAMETERS[4:], rest, strict=True)}
    for heads in (query,) if key is None else (query, key):
        heads.copy_(_rotated(heads, positions, cache, settings))


def _rotary_sizes(positions: Tensor, query: Tensor, key: Any, cache: Tensor, *rest: Any) -> Any:
    positions = positions if rest[-2] is None else positions[0]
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
        yield {
            "positions": integers(make, [[5, 0, 9, 1], [2, 0, 3, 8], [7, 4, 9, 6]]),
            "query": make(4, 3, 128),
            "key": make(4, 128),
            "cos_sin_cache": make(10, 128),
            "head_size": 128,
            "is_neox": is_neox,
            "mrope_section": [24, 20, 20],
            "mrope_interleaved": is_neox,
        }


def _eager(call: Call) -> Run | None:
    positions, query, key, cache, head_size, is_neox, offset, inverse, section, _ = call.arguments
    if not is_neox or offset or inverse or section:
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
        _PARAMETERS,
        infer=_infer_rotary,
        reference=_rotary_reference,
        sizes=_rotary_sizes,
        flops=lambda positions, query, *_: 6 * query.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_rotary_samples,
        details=(
            "It is vLLM's. `positions` is `[T]` or `[B, S]`. `query` and `key` end in "
            "`heads * head_size` or `heads, head_size`, and `key` may be `None`. A cache row is "
            "cosines then sines, in any float dtype. `inverse` negates the sines. With "
            "`mrope_section`, `positions` begins with 3 axes, and each frequency follows one: by "
            "consecutive sections, or if interleaved `i % 3` while `i < 3 * mrope_section[i % 3]`, "
            "and else the first."
        ),
        work=_work,
        eager=_eager,
        substitutes=lambda positions, query, key, cache, *_: {"cos_sin_cache": cache[:4096]},
        valid_values=_rotary_values,
        recorded=_recorded,
    ),
)
