"""Experts with quantised weights, of which only a few are dequantised at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_dtype, require_indices, require_shape
from infini.ops._catalog.moe import experts, routes
from infini.ops._catalog.quantized import formats
from infini.ops._catalog.quantized.formats import E4M3, E8M0, FORMATS
from infini.ops._catalog.quantized.scaled import random_codes
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import (
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Values,
    Work,
    bucket,
    output,
)
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen_factor
from infini.ops.declare._sizes import stored_bytes

_MOST_DEQUANTIZED = 1 << 24  # Weights at a time, unless one expert has more.


class _Stack:
    """Stands for the experts' weights. Indexing it dequantises those experts."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[Any], Tensor]
    ) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: Tensor | int) -> Tensor:
        return self._read(chosen)

    def dim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> _Stack:
        count, width, depth = self.shape
        return _Stack((count, depth, width), self.dtype, lambda chosen: self._read(chosen).mT)


def _pick(tensor: Tensor | None, chosen: Tensor | int) -> Any:
    if tensor is not None and tensor.dtype is E4M3:  # Not every device can index it.
        return tensor.view(torch.uint8)[chosen].view(E4M3)
    return None if tensor is None else tensor[chosen]


def _of_both(name: str, kind: Kind = Kind.TENSOR, **fields: Any) -> list[Parameter]:
    return [Parameter(f"{w}_{name}", kind, keyword_only=True, **fields) for w in ("w1", "w2")]


_SHARED = len(experts.PARAMETERS) - 1
_PARAMETERS = (
    experts.PARAMETERS[0],
    *(Parameter(name, is_weight=True, values=Values.BITS) for name in ("w1", "w2")),
    *experts.PARAMETERS[3:_SHARED],
    *_of_both("scales", is_weight=True, values=Values.POSITIVE),
    *_of_both("zeros", default=None, is_weight=True),
    *_of_both("factor", default=None, values=Values.POSITIVE),
    Parameter("format", Kind.TEXT, keyword_only=True),
    *_of_both("group_size", Kind.INTEGER),
    *_of_both("block_rows", Kind.INTEGER, default=1),
    output(),
)


def _tensors(a: Any, name: str) -> list[Any]:
    return [getattr(a, name + part) for part in ("", "_scales", "_zeros", "_factor")]


def _stack(a: Any, name: str) -> _Stack:
    tensors: Any = _tensors(a, name)
    options = (a.format, getattr(a, f"{name}_group_size"), getattr(a, f"{name}_block_rows"))
    require_shape(name, tensors[0], "experts", "N", "bytes")
    layout: Any = (*tensors, *options, f"{name}_")
    shape = formats.require_layout(*layout)

    def read(chosen: Tensor | int) -> Tensor:
        return formats.dequantized(*(*[_pick(tensor, chosen) for tensor in tensors], *options))

    return _Stack(shape, a.hidden_states.dtype, read)


def _as_unquantized(*values: Any) -> tuple[Any, ...]:
    """The arguments of `fused_experts`."""
    a = named(_PARAMETERS, values)
    return a.hidden_states, _stack(a, "w1"), _stack(a, "w2"), *values[3:_SHARED], a.out


def _infer(*values: Any) -> tuple[Result]:
    require_dtype("hidden_states", values[0], *FLOATS)
    return experts.infer(*_as_unquantized(*values))


def _multiply(rows: Tensor, weights: _Stack, starts: Tensor) -> Tensor:
    return routes.grouped_product(rows, weights, starts, widen_factor, _MOST_DEQUANTIZED)


def _flops(*values: Any) -> int:
    a = named(_PARAMETERS, values)
    stored: int = a.w1.shape[1:].numel() + a.w2.shape[1:].numel()
    return 2 * int(a.topk_ids.numel()) * stored * FORMATS[a.format].per_byte


def _work(call: Call) -> Work:
    a = named(_PARAMETERS, call.arguments)
    used = routes.experts_of(a.topk_ids, a.expert_map, len(a.w1)).unique()
    each = stored_bytes(*_tensors(a, "w1"), *_tensors(a, "w2")) // max(len(a.w1), 1)
    moved = 2 * a.hidden_states.nbytes + int((used < len(a.w1)).sum()) * each
    return Work(_flops(*call.arguments), moved)


def _valid_values(generator: torch.Generator, *values: Any) -> dict[str, Tensor]:
    a = named(_PARAMETERS, values)
    valid = experts.valid_values(generator, *_as_unquantized(*values))
    for name in ("w1", "w2"):
        _, scales, zeros, _ = _tensors(a, name)
        # One expert's serve all, which is quicker than drawing millions.
        valid[f"{name}_scales"] = formats.valid_scales(generator, scales[:1]).expand(scales.shape)
        if zeros is not None:
            drawn = indexing.random_indices(generator, 16, zeros[:1])
            valid[f"{name}_zeros"] = drawn.expand(zeros.shape)
    return valid


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def weight(name: str, format: str, shape: Any, group: int, rows: int, dtype: Any) -> Any:
        kind, (count, width, depth) = FORMATS[format], shape
        spread = make(count, -(-width // rows), -(-depth // group)).float().abs()
        small = 1 / (1024 if format == "int8" else 16)
        return {
            name: random_codes(make, kind.dtype, count, width, depth // kind.per_byte),
            f"{name}_scales": (123 + spread % 4 if dtype is E8M0 else spread * small).to(dtype),
            f"{name}_group_size": group,
            f"{name}_block_rows": rows,
        }

    def call(format: str, tokens: int, hidden: int, inner: int, *layout: Any) -> Any:
        ids = [[(t * t + 2 * j) % 4 - 1 for j in range(2)] for t in range(tokens)]
        return {
            "hidden_states": make(tokens, hidden) / hidden**0.5,
            **weight("w1", format, (3, 2 * inner, hidden), *layout),
            **weight("w2", format, (3, hidden, inner), *layout),
            "topk_weights": make(tokens, 2).float(),
            "topk_ids": indexing.integers(make, ids),
            "format": format,
        }

    biases = {"w1_bias": make(3, 64), "w2_bias": make(3, 64)}
    yield call("e2m1", 1, 64, 32, 32, 1, E8M0) | biases | {"activation": "swigluoai", "limit": 0.5}
    zeros = {"w1_zeros": random_codes(make, torch.uint8, 3, 32, 2) % 16}
    mapping = {"expert_map": indexing.integers(make, [1, -1, 0]), "residual": make(19, 32)}
    yield call("int4", 19, 32, 16, 16, 1, torch.float16) | zeros | mapping
    yield call("int8", 2, 7, 5, 7, 1, torch.float32) | {"w2_factor": make(3, 7).float().abs()}
    yield call("e4m3", 9, 48, 16, 32, 32, torch.float32) | {"activation": "gelu"}


_WNA16 = (
    Parameter("input"),
    Parameter("b_qweight", is_weight=True, values=Values.BITS),
    Parameter("b_scales", is_weight=True, values=Values.POSITIVE),
    Parameter("b_qzeros", nullable=True, values=Values.BITS),
    Parameter("topk_weights", nullable=True),
    *map(Parameter, ("sorted_token_ids", "expert_ids", "num_tokens_post_pad")),
    *(Parameter(name, Kind.INTEGER) for name in ("top_k", "block_size_m", "block_size_n")),
    *(Parameter(name, Kind.INTEGER) for name in ("block_size_k", "bit")),
    output("output"),
)


def _infer_wna16(*values: Any) -> tuple[Result]:
    a = named(_WNA16, values)
    if a.bit not in (4, 8):
        raise ArgumentValueError(f"`bit` must be 4 or 8, not {a.bit}")
    if a.top_k < 1 or a.block_size_m < 1:
        raise ArgumentValueError("`top_k` and `block_size_m` must be positive")
    require_dtype("input", a.input, *FLOATS)
    require_shape("input", a.input, "tokens", "K")
    (tokens, depth), per_byte = a.input.shape, 8 // a.bit
    require_dtype("b_qweight", a.b_qweight, torch.uint8)
    require_shape("b_qweight", a.b_qweight, "experts", "N", depth // per_byte)
    count, width, _ = a.b_qweight.shape
    require_dtype("b_scales", a.b_scales, *FLOATS)
    require_shape("b_scales", a.b_scales, count, width, "groups")
    groups = a.b_scales.shape[2]
    if depth % per_byte or groups == 0 or depth % groups:
        raise ArgumentValueError(f"rows of {depth} are not whole bytes in {groups} equal groups")
    if a.b_qzeros is not None:
        require_dtype("b_qzeros", a.b_qzeros, torch.uint8)
        require_shape("b_qzeros", a.b_qzeros, count, (width + per_byte - 1) // per_byte, groups)
    if a.topk_weights is not None:
        require_dtype("topk_weights", a.topk_weights, *FLOATS)
        if a.topk_weights.numel() != tokens * a.top_k:
            require_shape("topk_weights", a.topk_weights, tokens, a.top_k)
    for name, size in (("sorted_token_ids", "routes"), ("expert_ids", "blocks")):
        require_indices(name, getattr(a, name), size)
    require_indices("num_tokens_post_pad", a.num_tokens_post_pad, 1)
    return (Result((tokens, a.top_k, width), a.input.dtype),)


def _experts_by_route(a: Any, total: int) -> Tensor:
    """Undoes `moe_align_block_size`. A route that it does not list has -1."""
    listed = a.sorted_token_ids[: len(a.expert_ids) * a.block_size_m].long()
    places = torch.arange(len(listed), device=listed.device)
    is_route = (places < a.num_tokens_post_pad) & (listed >= 0) & (listed < total)
    owners = a.expert_ids[places // a.block_size_m].long()
    found: Tensor = listed.new_full((total + 1,), -1)
    return found.scatter_(0, listed.where(is_route, total), owners)[:-1]


def _wna16_weights(a: Any, chosen: Tensor | int) -> Tensor:
    codes, scales, zeros = (_pick(t, chosen) for t in (a.b_qweight, a.b_scales, a.b_qzeros))
    codes = formats.nibbles(codes) if a.bit == 4 else codes
    groups = codes.float().unflatten(-1, (scales.shape[-1], codes.shape[-1] // scales.shape[-1]))
    if zeros is not None and a.bit == 4:
        zeros = formats.nibbles(zeros.mT).mT[..., : scales.shape[-2], :]
    centred = groups - (2 ** (a.bit - 1) if zeros is None else zeros[..., None])
    weights: Tensor = (centred * scales[..., None]).flatten(-2)
    return weights


def _wna16(*values: Any) -> tuple[Tensor]:
    a = named(_WNA16, values)
    (tokens, depth), (count, width, _) = a.input.shape, a.b_qweight.shape
    ids = _experts_by_route(a, tokens * a.top_k)
    if type(ids) is Tensor:
        indexing.require(ids < count, f"`expert_ids` must be under {count}")
    ordered = routes.Sorted.of(ids, None, count)
    weights = _Stack((count, width, depth), a.input.dtype, functools.partial(_wna16_weights, a))
    products = _multiply(a.input[ordered.routes // a.top_k], weights.mT, ordered.starts)
    if a.topk_weights is not None:
        shares = a.topk_weights.flatten()[ordered.routes].where(ordered.experts < count, 0)
        products = products * shares[:, None]
    return (products[ordered.places()].view(tokens, a.top_k, width),)


def _valid_blocks(generator: torch.Generator, *values: Any) -> dict[str, Tensor]:
    a = named(_WNA16, values)
    return {
        "b_scales": formats.valid_scales(generator, a.b_scales),
        "sorted_token_ids": torch.arange(len(a.sorted_token_ids), device="cpu"),
        "expert_ids": indexing.random_indices(generator, len(a.b_qweight), a.expert_ids),
        "num_tokens_post_pad": torch.tensor([len(a.sorted_token_ids)], device="cpu"),
    }


def _wna16_samples(make: Make) -> Iterator[dict[str, Any]]:
    for bit, is_symmetric in ((4, False), (8, True), (8, False)):
        zeros = None if is_symmetric else random_codes(make, torch.uint8, 3, bit * 3, 2)
        yield {
            "input": make(3, 32),
            "b_qweight": random_codes(make, torch.uint8, 3, 24, bit * 4),
            "b_scales": make(3, 24, 2).abs() / 2**bit,
            "b_qzeros": zeros,
            "topk_weights": None if is_symmetric else make(3, 2).float(),
            "sorted_token_ids": indexing.integers(make, [0, 3, 4, 6, 1, 5, 6, 6, 2, 6, 6, 6]),
            "expert_ids": indexing.integers(make, [0, 2, 1]),
            "num_tokens_post_pad": indexing.integers(make, [8]),
        } | {"top_k": 2, "block_size_m": 4, "block_size_n": 64, "block_size_k": 32, "bit": bit}


DECLARATIONS = (
    Declaration(
        "dequantized_experts",
        "`fused_experts` on the tensors of two stacked `QuantizedWeight`s",
        _PARAMETERS,
        infer=_infer,
        reference=lambda *values: (experts.mixed(_multiply, *_as_unquantized(*values)),),
        samples=_samples,
        dtypes=FLOATS,
        details="`w1` and `w2` are their codes.",
        rounds_midway=True,
        sizes=lambda x, w1, w2, weights, *_: {
            "tokens": bucket(len(x)),
            "k": weights.shape[1],
            "experts": "x".join(map(str, w2.shape)),
        },
        flops=_flops,
        work=_work,
        valid_values=_valid_values,
    ),
    Declaration(
        "moe_wna16_gemm",
        "each route's `input[route // top_k] @ ((b_qweight - b_qzeros) * b_scales)[expert].T`",
        _WNA16,
        infer=_infer_wna16,
        reference=_wna16,
        samples=_wna16_samples,
        dtypes=FLOATS,
        details=(
            "The routing is from `moe_align_block_size` with `block_size_m`, and a route that it "
            "lacks gets zeros. The other two block sizes are ignored."
        ),
        flops=lambda *values: 2 * values[-1].numel() * values[0].shape[1],
        valid_values=_valid_blocks,
    ),
)
