"""Routes laid out for other libraries' kernels, and the sum of their results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import integers
from infini.ops._catalog.common.requirements import require_floating, require_shape
from infini.ops._catalog.moe import routes
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    ShortForm,
    bucket,
    output,
)
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen

_MOST_EXPERTS = 1 << 16
_MOST_INT32 = (1 << 31) - 1
_MOST_SWAPPED_ROUTES, _SCALE_BLOCK = 64, 128


def _require_counts(**counts: tuple[int, int]) -> None:
    """Each with its limit."""
    for name, (count, most) in counts.items():
        if not 1 <= count <= most:
            raise ArgumentValueError(f"`{name}` must be from 1 to {most:,}, not {count}")


def _valid_routes(generator: torch.Generator, ids: Any, mapping: Any, count: int) -> dict[str, Any]:
    if ids is None:
        return {}
    known = count if mapping is None else len(mapping)
    chosen = routes.random_routes(generator, len(ids), ids.shape[1], known)
    return {"topk_ids": chosen, "expert_map": routes.random_map(known, count)}


def _sample_ids(make: Make, tokens: int, k: int, count: int, dtype: Any = torch.int32) -> Tensor:
    """With some that are no expert's."""
    ids = [[(7 * t * t + 3 * j) % (count + 2) - 1 for j in range(k)] for t in range(tokens)]
    return integers(make, ids, dtype)


def _infer_aligned(ids: Tensor, mapping: Any, count: int, size: int, *given: Any) -> Any:
    routes.require_routes(ids, mapping)
    _require_counts(num_experts=(count, _MOST_EXPERTS), block_size=(size, 1 << 14))
    capacity = min(ids.numel() + count * (size - 1), ids.numel() * size)
    if capacity > _MOST_INT32:
        raise ArgumentValueError("the padded routes are too many to count in int32")
    sizes = [capacity, -(-capacity // size)]
    for index, least in enumerate((capacity, capacity // size)):
        if given[index] is not None and given[index].dim() == 1 and given[index].shape[0] >= least:
            sizes[index] = given[index].shape[0]
    return tuple(Result((length,), torch.int32) for length in (*sizes, 1))


def _aligned(ids: Tensor, mapping: Any, count: int, size: int, *given: Tensor) -> Any:
    ordered, total = routes.Sorted.of(ids, mapping, count), ids.numel()
    firsts, capacity = routes.running_totals(ordered.starts.diff(), size), len(given[0])
    places = torch.arange(total, device=ids.device) + (firsts - ordered.starts)[ordered.experts]
    places = places.where(ordered.experts < count, capacity)
    padded = places.new_full((capacity + 1,), total).scatter_(0, places, ordered.routes)
    blocks = torch.arange(len(given[1]), device=ids.device) * size
    experts = torch.searchsorted(firsts, blocks, right=True) - 1
    return padded[:-1], experts.where(experts < count, -1), firsts[-1:]


def _aligned_samples(make: Make) -> Iterator[dict[str, Any]]:
    for tokens, k, count, size in ((1, 8, 128, 16), (37, 3, 5, 4), (700, 2, 9, 1)):
        ids = _sample_ids(make, tokens, k, count)
        yield {"topk_ids": ids, "expert_map": None, "num_experts": count, "block_size": size}
    mapped = {"expert_map": integers(make, [2, -1, 0, 9]), "num_experts": 4, "block_size": 3}
    yield mapped | {"topk_ids": _sample_ids(make, 9, 2, 4, torch.int64)}


_PROBLEMS = (
    Parameter("topk_ids"),
    *(Parameter(name, Kind.INTEGER) for name in ("num_experts", "n", "k")),
    Parameter("is_gated", Kind.FLAG, True),
    *map(output, ("expert_offsets", "problem_sizes1", "problem_sizes2")),
    *map(output, ("input_permutation", "output_permutation")),
    Parameter("blockscale_offsets", default=None, mutated=True),
)
_WITHOUT_FLAG = tuple(p.name for p in _PROBLEMS if p.name != "is_gated")


def _infer_problems(*values: Any) -> tuple[Result, ...]:
    a = named(_PROBLEMS, values)
    routes.require_routes(a.topk_ids, None)
    count, most = a.num_experts, _MOST_INT32 // 2
    _require_counts(num_experts=(count, _MOST_EXPERTS), n=(a.n, most), k=(a.k, most))
    if a.blockscale_offsets is not None:
        require_shape("blockscale_offsets", a.blockscale_offsets, count + 1)
        if a.blockscale_offsets.dtype is not torch.int32:
            raise ArgumentTypeError("`blockscale_offsets` must have dtype int32")
    shapes = ((count + 1,), (count, 3), (count, 3), *[(a.topk_ids.numel(),)] * 2)
    return tuple(Result(shape, torch.int32) for shape in shapes)


def _problems(*values: Any) -> tuple[Tensor, ...]:
    a = named(_PROBLEMS, values)
    ordered = routes.Sorted.of(a.topk_ids, None, a.num_experts)
    counts, is_scaled = ordered.starts.diff(), a.blockscale_offsets is not None
    is_swapped = a.topk_ids.numel() <= _MOST_SWAPPED_ROUTES and not is_scaled

    def sizes(width: int, depth: int) -> Tensor:
        pair = [counts, torch.full_like(counts, width)][:: -1 if is_swapped else 1]
        return torch.stack([*pair, torch.full_like(counts, depth)], 1)

    return (
        ordered.starts,
        *(sizes(a.n * (1 + a.is_gated), a.k), sizes(a.k, a.n)),
        ordered.routes // max(a.topk_ids.shape[1], 1),
        ordered.places().minimum(ordered.starts[-1]),
        *[routes.running_totals(counts, _SCALE_BLOCK)] * is_scaled,
    )


def _problem_samples(make: Make) -> Iterator[dict[str, Any]]:
    def call(tokens: int, k: int, count: int) -> dict[str, Any]:
        return {
            "topk_ids": _sample_ids(make, tokens, k, count),
            "num_experts": count,
            "n": 5,
            "k": 7,
        }

    yield call(8, 8, 40)
    yield call(700, 2, 9) | {"is_gated": False}
    yield call(5, 2, 3) | {"blockscale_offsets": integers(make, [-1] * 4)}


def _infer_sum(input: Tensor, ids: Any, mapping: Any, _: Any) -> tuple[Result]:
    require_floating("input", input)
    require_shape("input", input, "tokens", "k", "hidden")
    if ids is not None:
        routes.require_routes(ids, mapping, *input.shape[:2])
    elif mapping is not None:
        raise ArgumentValueError("`expert_map` needs `topk_ids`")
    return (Result((input.shape[0], input.shape[2]), input.dtype),)


def _sum(input: Tensor, ids: Any, mapping: Any, _: Any) -> tuple[Tensor]:
    if ids is not None:
        is_routed = routes.experts_of(ids, mapping, _MOST_INT32) < _MOST_INT32
        input = input.where(is_routed.view(*ids.shape, 1), 0)
    return (widen(input).sum(1),)


def _sum_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"input": make(1, 8, 2056)}
    yield {"input": make(9, 2, 7), "topk_ids": _sample_ids(make, 9, 2, 4)}
    mapped = {"topk_ids": _sample_ids(make, 5, 3, 3), "expert_map": integers(make, [0, -1, 1, 2])}
    yield {"input": make(5, 3, 64)} | mapped


def _route_sizes(ids: Tensor, *_: Any) -> dict[str, int]:
    return {"routes": bucket(ids.numel())}


DECLARATIONS = (
    Declaration(
        "moe_align_block_size",
        "the routes by expert in padded blocks, each block's expert, and the padded count",
        (
            Parameter("topk_ids"),
            Parameter("expert_map", default=None),
            *(Parameter(name, Kind.INTEGER) for name in ("num_experts", "block_size")),
            *map(output, ("sorted_token_ids", "experts_ids", "num_tokens_post_pad")),
        ),
        infer=_infer_aligned,
        reference=_aligned,
        samples=_aligned_samples,
        dtypes=FLOATS[:1],
        accuracy=Accuracy.EXACT,
        sizes=_route_sizes,
        valid_values=lambda generator, ids, mapping, count, *_: _valid_routes(
            generator, ids, mapping, count
        ),
    ),
    Declaration(
        "get_cutlass_moe_mm_data",
        "the offsets, problem sizes and permutations of a CUTLASS grouped product",
        _PROBLEMS,
        infer=_infer_problems,
        reference=_problems,
        samples=_problem_samples,
        dtypes=FLOATS[:1],
        short_forms=(ShortForm(_WITHOUT_FLAG[:-1]), ShortForm(_WITHOUT_FLAG)),
        accuracy=Accuracy.EXACT,
        sizes=_route_sizes,
        valid_values=lambda generator, ids, count, *_: {
            "topk_ids": routes.random_routes(generator, len(ids), ids.shape[1], count)
        },
    ),
    Declaration(
        "moe_sum",
        "`[tokens, k, hidden]` summed over `k`, less the routes that have no expert",
        (
            Parameter("input"),
            *(Parameter(name, default=None) for name in ("topk_ids", "expert_map")),
            output("output"),
        ),
        infer=_infer_sum,
        reference=_sum,
        samples=_sum_samples,
        dtypes=FLOATS,
        short_forms=(ShortForm(("input", "output")),),
        accuracy=Accuracy.POINTWISE,
        sizes=lambda input, *_: {
            "tokens": bucket(len(input)),
            "k": input.shape[1],
            "width": input.shape[2],
        },
        flops=lambda input, *_: input.numel(),
        valid_values=lambda generator, _, ids, mapping, out: _valid_routes(
            generator, ids, mapping, 8
        ),
        differentiates_reference=True,
    ),
)
