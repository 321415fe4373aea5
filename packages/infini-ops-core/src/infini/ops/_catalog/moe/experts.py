"""The experts' products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._catalog.moe import recorded, routes
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Call,
    Case,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    Work,
    bucket,
    output,
)
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen, widen_factor
from infini.ops.declare._sizes import stored_bytes

Convert = Callable[[Tensor], Tensor]

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_CLAMPED, _UNGATED = "swigluoai", "relu2_no_mul"
_DISTINCT_ROWS = 61
PARAMETERS = (
    Parameter("hidden_states"),
    *(Parameter(name, is_weight=True) for name in ("w1", "w2")),
    Parameter("topk_weights"),
    Parameter("topk_ids", picks_weights=True),
    Parameter("activation", Kind.TEXT, "silu"),
    *(Parameter(name, default=None) for name in ("expert_map", "w1_bias", "w2_bias")),
    Parameter("interleaved", Kind.FLAG, None),
    Parameter("limit", Kind.SETTING, None),
    Parameter("alpha", Kind.SETTING, 1.702),
    Parameter("residual", default=None, in_place=True),
    output(),
)


def infer(*values: Any) -> tuple[Result]:
    a = named(PARAMETERS, values)
    biases = {"w1_bias": a.w1_bias, "w2_bias": a.w2_bias}
    require_one_float_dtype(
        hidden_states=a.hidden_states, w1=a.w1, w2=a.w2, residual=a.residual, **biases
    )
    require_choice("activation", a.activation, (*_GATES, _CLAMPED, _UNGATED))
    require_shape("hidden_states", a.hidden_states, "tokens", "hidden")
    tokens, hidden = a.hidden_states.shape
    require_shape("w2", a.w2, "experts", hidden, "inner")
    count, _, inner = a.w2.shape
    require_shape("w1", a.w1, count, inner if a.activation == _UNGATED else 2 * inner, hidden)
    for (name, bias), weight in zip(biases.items(), (a.w1, a.w2), strict=True):
        if bias is not None:
            require_shape(name, bias, *weight.shape[:2])
    routes.require_routes(a.topk_ids, a.expert_map, tokens, "k")
    require_floating("topk_weights", a.topk_weights)
    require_shape("topk_weights", a.topk_weights, *a.topk_ids.shape)
    if a.residual is not None:
        require_shape("residual", a.residual, tokens, hidden)
    if a.limit is not None and not a.limit > 0:
        raise ArgumentValueError(f"`limit` must be positive, not {a.limit}")
    return (Result((tokens, hidden), a.hidden_states.dtype),)


def activated(
    both: Tensor, activation: str, interleaved: bool | None, limit: float | None, alpha: float
) -> Tensor:
    """Of the first product."""
    if activation == _UNGATED:
        return both.relu().square()
    if activation == _CLAMPED:
        interleaved, limit = interleaved is not False, limit or 7.0
    inner = both.shape[-1] // 2
    gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else (both[:, :inner], both[:, inner:])
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == _CLAMPED:
        return (up + 1) * gate * (alpha * gate).sigmoid()
    return _GATES[activation](gate) * up


def _require_known_ids(ids: Tensor, mapping: Tensor | None, count: int) -> None:
    if type(ids) is not Tensor or not indexing.is_readable(ids):
        return
    known = count if mapping is None else len(mapping)
    indexing.require(ids < known, f"`topk_ids` must be under {known}")
    if mapping is not None:
        indexing.require(mapping < count, f"`expert_map` must be under {count}")


def mixed(multiply: Callable[..., Tensor], *values: Any) -> Tensor:
    a = named(PARAMETERS, values)
    (tokens, k), count, dtype = a.topk_ids.shape, len(a.w1), a.hidden_states.dtype
    _require_known_ids(a.topk_ids, a.expert_map, count)
    ordered = routes.Sorted.of(a.topk_ids, a.expert_map, count)

    def project(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        product = widen(multiply(rows, weights.mT, ordered.starts))
        if bias is None:
            return product
        return product + functional.pad(bias, (0, 0, 0, 1))[ordered.experts]

    both = project(a.hidden_states[ordered.routes // max(k, 1)], a.w1, a.w1_bias).to(dtype)
    inner = activated(widen(both), a.activation, a.interleaved, a.limit, a.alpha).to(dtype)
    weights = a.topk_weights.flatten()[ordered.routes].where(ordered.experts < count, 0)
    results = project(inner, a.w2, a.w2_bias) * weights[:, None]
    total: Tensor = results[ordered.places()].view(tokens, k, a.w2.shape[1]).sum(1)
    return total if a.residual is None else total + a.residual


def _recorded(*values: Any) -> Tensor:
    a = named(PARAMETERS, values)
    _require_known_ids(a.topk_ids, a.expert_map, len(a.w1))
    return recorded.in_steps(a, activated)


def products_in(convert: Convert) -> Callable[..., Tensor]:
    return functools.partial(routes.grouped_product, convert=convert)


def _direct(compute: Callable[..., Tensor], call: Call) -> Run | None:
    has_odd_rows = any(size % 2 for size in call.arguments[1].shape[1:])
    if call.device.type == "cpu" and _torch_probes.has_amx and has_odd_rows:
        return None  # Torch's kernel would read beside the rows.

    def run(*arguments: Any) -> None:
        with _torch_probes.without_autocast():
            arguments[-1].copy_(compute(products_in(lambda tensor: tensor), *arguments))

    return run


def _eager(call: Call) -> Run | None:
    """Torch sorts the routes, gathers them, multiplies twice in groups, and sums."""
    a = named(PARAMETERS, call.arguments)
    is_plain = all(t is None for t in (a.expert_map, a.w1_bias, a.w2_bias, a.residual))
    is_aligned = not (a.w2.shape[1] % 8 or a.w2.shape[2] % 8)
    if not (is_plain and is_aligned and hasattr(torch, "_grouped_mm")):
        return None

    def run(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *_: Any) -> Tensor:
        experts, order = ids.flatten().sort()
        every = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        both = torch._grouped_mm(x[order // ids.shape[1]], w1.mT, ends)
        inner = activated(both, a.activation, a.interleaved, a.limit, a.alpha)
        products = torch._grouped_mm(inner, w2.mT, ends)
        results = torch.empty_like(products).index_copy_(0, order, products).view(*ids.shape, -1)
        return (results * weights[..., None].to(x.dtype)).sum(1)

    return run


def _flops(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, *_: Any) -> int:
    return 2 * weights.numel() * (w1.shape[1:].numel() + w2.shape[1:].numel())


def _work(call: Call) -> Work:
    x, w1, w2 = call.arguments[:3]
    used = routes.experts_of(call["topk_ids"], call["expert_map"], len(w1)).unique()
    each = stored_bytes(w1[:1], w2[:1])
    return Work(_flops(*call.arguments), 2 * x.nbytes + int((used < len(w1)).sum()) * each)


def valid_values(generator: torch.Generator, *values: Any) -> dict[str, Tensor]:
    a = named(PARAMETERS, values)
    (tokens, hidden), count = a.hidden_states.shape, len(a.w1)
    known = count if a.expert_map is None else len(a.expert_map)
    # Small enough for fp16 to hold the products.
    rows = torch.randn(_DISTINCT_ROWS, hidden, generator=generator, device="cpu") / hidden**0.5
    # Positive, as a router's are. Of one norm, so that a tolerance means the same for each token.
    shares = torch.rand(a.topk_ids.shape, generator=generator, device="cpu") + 0.25
    return {
        "hidden_states": rows[torch.arange(tokens, device="cpu") % _DISTINCT_ROWS],
        "topk_weights": functional.normalize(shares),
        "topk_ids": routes.random_routes(generator, tokens, a.topk_ids.shape[1], known),
        "expert_map": routes.random_map(known, count),
    }


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def call(tokens: int, k: int, count: int, hidden: int, inner: int, known: int = 0) -> Any:
        ids = [
            [(t * t + 2 * j) % ((known or count) + 1) - 1 for j in range(k)] for t in range(tokens)
        ]
        return {
            "hidden_states": make(tokens, hidden) / hidden**0.5,
            "w1": make(count, 2 * inner, hidden),
            "w2": make(count, hidden, inner),
            "topk_weights": make(tokens, k).float(),
            "topk_ids": indexing.integers(make, ids, torch.int64 if k == 2 else torch.int32),
        }

    def transposed(given: dict[str, Any]) -> dict[str, Any]:
        return given | {name: given[name].mT.contiguous().mT for name in ("w1", "w2")}

    yield call(1, 4, 9, 264, 72) | {"residual": make(1, 264)}
    yield call(37, 2, 2, 40, 136) | {"activation": "gelu", "limit": 0.5}
    biases = {"w1_bias": make(3, 80), "w2_bias": make(3, 136)}
    yield transposed(call(5, 3, 3, 136, 40)) | biases | {"activation": _CLAMPED, "limit": 1.5}
    mapping = {"expert_map": indexing.integers(make, [1, -1, 0, -1, 2])}
    yield transposed(call(14, 2, 3, 24, 48, 5)) | mapping | {"activation": "gelu_tanh"}
    yield call(3, 3, 4, 32, 16) | {"activation": _UNGATED, "w1": make(4, 16, 32)}
    yield call(4, 2, 3, 7, 5) | {"interleaved": True, "residual": make(4, 7)}
    yield call(2, 3, 3, 16, 8) | {"activation": _CLAMPED, "interleaved": False, "alpha": 1.2}


def _cases(device: torch.device) -> list[Case]:
    count, hidden, inner = (16, 512, 192) if device.type == "cpu" else (128, 2048, 768)

    def arrange(x: Tensor, w1: Tensor, w2: Tensor) -> tuple[Any, ...]:
        ids = routes.random_routes(torch.Generator().manual_seed(0), len(x), 8, count).to(x.device)
        return x / hidden**0.5, w1, w2, torch.full_like(ids, 0.125, dtype=torch.float32), ids

    weights = ((count, 2 * inner, hidden), (count, hidden, inner))
    dtype, counts = (
        (torch.float32, (1,)) if device.type == "cpu" else (torch.bfloat16, (1, 32, 4096))
    )
    return [Case("fused_experts", dtype, ((n, hidden), *weights), arrange=arrange) for n in counts]


def _with_quantized_weights(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[str, Sequence[Any], Mapping[str, Any]] | None:
    weights: list[Any] = [args[i] if i < len(args) else kwargs.get(f"w{i}") for i in (1, 2)]
    is_quantized = [not isinstance(w, Tensor) and hasattr(w, "block_rows") for w in weights]
    if not any(is_quantized):
        return None
    w1, w2 = weights[0], weights[1]
    if not all(is_quantized) or w1.format != w2.format:
        raise ArgumentTypeError("`fused_experts`: `w1` and `w2` must be quantised to one format")
    positional, keywords = list(args), {**kwargs, "format": w1.format}
    for i, weight in ((1, w1), (2, w2)):
        if weight.order is not None:
            raise ArgumentValueError(f"`fused_experts`: `w{i}` must not have an `order`")
        if i < len(args):
            positional[i] = weight.codes
        else:
            keywords[f"w{i}"] = weight.codes
        for name in ("scales", "zeros", "factor", "group_size", "block_rows"):
            keywords[f"w{i}_{name}"] = getattr(weight, name)
    return "dequantized_experts", positional, keywords


def _infer_grouped(mat_a: Tensor, mat_b: Tensor, offs: Tensor, out: Any) -> tuple[Result]:
    require_one_float_dtype(mat_a=mat_a, mat_b=mat_b)
    require_shape("mat_a", mat_a, "rows", "K")
    require_shape("mat_b", mat_b, "groups", mat_a.shape[1], "N")
    require_indices("offs", offs, mat_b.shape[0])
    return (Result((mat_a.shape[0], mat_b.shape[2]), mat_a.dtype),)


def _grouped(multiply: Any, mat_a: Tensor, mat_b: Tensor, offs: Tensor, out: Any) -> Any:
    return multiply(mat_a, mat_b, routes.group_starts(offs, len(mat_a)))


def _of_groups(grad: Tensor, mat_a: Tensor, mat_b: Tensor, offs: Tensor, out: Any) -> Tensor:
    """In the layout of `mat_b`, or autograd would copy it."""
    if mat_b.stride(1) == 1:
        return ops.grouped_outer(grad, mat_a, offs).mT
    return ops.grouped_outer(mat_a, grad, offs)


def _grouped_samples(make: Make) -> Iterator[dict[str, Any]]:
    for rows, depth, width, ends in (
        (8, 264, 72, [3, 3, 8]),
        (45, 40, 136, [0, 37, 40]),
        (6, 7, 5, [1, 6]),
    ):
        given = {"mat_a": make(rows, depth), "offs": indexing.integers(make, ends)}
        yield given | {"mat_b": make(len(ends), width, depth).mT}
        yield given | {"mat_b": make(len(ends), depth, width)}


DECLARATIONS = (
    Declaration(
        "fused_experts",
        "each token's experts, `w2[e] @ activation(w1[e] @ x)`, summed by `topk_weights`",
        PARAMETERS,
        infer=infer,
        reference=lambda *values: (mixed(products_in(widen_factor), *values),),
        samples=_samples,
        dtypes=(*FLOATS, torch.float64),
        details=(
            "`w1` is `[E, 2 * inner, hidden]`, gate first, and `w2` is `[E, hidden, inner]`; pass "
            "transposed weights as `w.mT`. A negative id adds nothing. Both may be stacked "
            "`QuantizedWeight`s."
        ),
        forwards=_with_quantized_weights,
        rounds_midway=True,
        sizes=lambda x, w1, w2, weights, *_: {
            "tokens": bucket(len(x)),
            "k": weights.shape[1],
            "experts": "x".join(map(str, w2.shape)),
        },
        direct=functools.partial(_direct, mixed),
        flops=_flops,
        work=_work,
        eager=_eager,
        cases=_cases,
        valid_values=valid_values,
        recorded=_recorded,
    ),
    Declaration(
        "grouped_mm",
        "`mat_a[offs[g - 1] : offs[g]] @ mat_b[g]` for each group",
        (
            Parameter("mat_a"),
            Parameter("mat_b", is_weight=True),
            Parameter("offs", picks_weights=True),
            output(),
        ),
        infer=_infer_grouped,
        reference=lambda *values: (_grouped(products_in(widen_factor), *values),),
        samples=_grouped_samples,
        dtypes=(*FLOATS, torch.float64),
        details="Rows past the last group are zeros.",
        sizes=lambda mat_a, mat_b, *_: {
            "rows": bucket(len(mat_a)),
            "groups": "x".join(map(str, mat_b.shape)),
        },
        direct=functools.partial(_direct, _grouped),
        flops=lambda mat_a, mat_b, *_: 2 * mat_a.numel() * mat_b.shape[2],
        valid_values=lambda generator, mat_a, mat_b, *_: {
            "offs": routes.random_ends(generator, len(mat_a), len(mat_b))
        },
        gradients={
            "mat_a": Gradient(
                lambda grad, a, b, offs, _: ops.grouped_mm(grad, b.mT, offs), ("mat_b", "offs")
            ),
            "mat_b": Gradient(_of_groups, ("mat_a", "mat_b", "offs")),
        },
    ),
)
