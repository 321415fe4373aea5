"""The write to a paged KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import integers, put_rows, require, shortened, shuffled
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Residence,
    Result,
    Run,
    Work,
)
from infini.ops.declare._sizes import bucket, stored_bytes

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_FP8_LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}


def _infer(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> tuple[Result, ...]:
    require_choice("kv_cache_dtype", kv_cache_dtype, ("auto", *_FP8))
    require_one_float_dtype(key=key, value=value)
    require_indices("slot_mapping", slot_mapping, "tokens")
    require_shape("key_cache", key_cache, "blocks", "block_size", "heads", "D")
    require_shape("value_cache", value_cache, *key_cache.shape[:3], "D")
    dtypes = [key.dtype] if kv_cache_dtype == "auto" else [torch.uint8, _FP8[kv_cache_dtype]]
    for name, rows, scale, cache in (
        ("key", key, k_scale, key_cache),
        ("value", value, v_scale, value_cache),
    ):
        require_shape(name, rows, "tokens", *cache.shape[2:])
        if rows.shape[0] < slot_mapping.shape[0]:
            raise ArgumentValueError(f"`{name}` has fewer rows than `slot_mapping`")
        if cache.dtype not in dtypes:
            raise ArgumentTypeError(
                f"`{name}_cache` has dtype {cache.dtype}, but `kv_cache_dtype` "
                f"{kv_cache_dtype!r} needs {' or '.join(map(str, dtypes))}"
            )
        if kv_cache_dtype != "auto":
            if scale is None or scale.numel() not in (1, rows.shape[1]):
                raise ArgumentValueError(f"fp8 needs `{name[0]}_scale`: one value, or one per head")
            require_floating(f"{name[0]}_scale", scale)
    return ()


def write_caches(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Any,
    v_scale: Any,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    blocks, size = key_cache.shape[:2]
    slots = slot_mapping.long()
    is_inside = slots < blocks * size
    require(is_inside, f"`slot_mapping` must be under the caches' {blocks * size} slots")
    place, keep = (slots // max(size, 1), slots % max(size, 1)), is_inside & (slots >= 0)
    for rows, scale, cache in ((key, k_scale, key_cache), (value, v_scale, value_cache)):
        rows = rows[: len(slots)]
        if fp8 := _FP8.get(kv_cache_dtype):
            scaled = rows.float() / scale.to(rows.device, torch.float32).reshape(-1, 1)
            rows = scaled.clamp_(-_FP8_LARGEST[fp8], _FP8_LARGEST[fp8]).to(fp8).view(torch.uint8)
            cache = cache.view(torch.uint8)
        put_rows(cache, *place, rows, keep)


def _reference(*arguments: Any) -> tuple[Tensor, ...]:
    caches = [cache.clone() for cache in arguments[-2:]]
    write_caches(*arguments[:-2], *caches)
    return tuple(caches)


def _substitutes(key: Tensor, value: Tensor, slot_mapping: Tensor, *rest: Any) -> dict[str, Tensor]:
    key_cache, value_cache = rest[-2:]
    key_cache = shortened(key_cache, len(slot_mapping))[: 4 * len(slot_mapping) + 1]
    return {"key_cache": key_cache, "value_cache": value_cache[: len(key_cache)]}


def _valid_values(
    generator: torch.Generator, key: Tensor, value: Tensor, slot_mapping: Tensor, *rest: Any
) -> dict[str, Any]:
    """Distinct slots, with some rows to skip."""
    count = len(slot_mapping)
    slots = torch.full((count,), -1, device="cpu")
    chosen = shuffled(generator, rest[-1].shape[:2].numel())[:count]
    slots[: len(chosen)] = chosen
    slots[2::64] = -1
    return {"slot_mapping": slots, "k_scale": 0.25, "v_scale": 2.0}


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for slots, rows, cache in (
        ([0, -1, 5], 3, (2, 4, 2, 64)),
        ([20, 3, -1, 7], 6, (7, 3, 5, 9)),
        ([-1], 1, (1, 1, 1, 1)),
    ):
        yield {
            "key": make(rows, *cache[2:]),
            "value": make(rows, *cache[2:]),
            "slot_mapping": integers(make, slots, torch.int64),
            "k_scale": None,
            "v_scale": None,
            "kv_cache_dtype": "auto",
            "key_cache": make(*cache),
            "value_cache": make(*cache),
        }
    for kind, dtype, scales in (
        ("fp8", torch.float8_e4m3fn, [0.25]),
        ("fp8_e5m2", torch.float8_e5m2, [4.0]),
        ("fp8_e4m3", torch.uint8, [1 / 512, 2.0]),  # The first head saturates.
    ):
        yield {
            "key": make(3, 2, 64),
            "value": make(3, 2, 64),
            "slot_mapping": integers(make, [6, -1, 1], torch.int64),
            "k_scale": torch.tensor(scales, device=make(0).device),
            "v_scale": torch.tensor([0.5], device=make(0).device),
            "kv_cache_dtype": kind,
            "key_cache": make(2, 4, 2, 64, dtype=dtype),
            "value_cache": make(2, 4, 2, 64, dtype=dtype),
        }


def _eager(call: Call) -> Run | None:
    key, value, slots, _, _, kind, *caches = call.arguments
    if kind != "auto" or not all(cache.is_contiguous() for cache in caches):
        return None

    def run(*_: Any) -> None:
        for rows, cache in zip((key, value), caches, strict=True):
            cache.flatten(0, 1)[slots] = rows

    return run


def _work(call: Call) -> Work:
    slots = call["slot_mapping"]
    row = sum(
        stored_bytes(call[name][:1], call[f"{name}_cache"][:1, :1]) for name in ("key", "value")
    )
    return Work(0, stored_bytes(slots) + int((slots >= 0).sum()) * row)


DECLARATIONS = (
    Declaration(
        "reshape_and_cache_flash",
        "the caches with each row of `key` and `value` in its slot, in place",
        (
            Parameter("key"),
            Parameter("value"),
            Parameter("slot_mapping"),
            Parameter("k_scale", nullable=True, residence=Residence.HOST_TOO),
            Parameter("v_scale", nullable=True, residence=Residence.HOST_TOO),
            Parameter("kv_cache_dtype", Kind.TEXT),
            Parameter("key_cache", mutated=True, is_paged=True),
            Parameter("value_cache", mutated=True, is_paged=True),
        ),
        infer=_infer,
        reference=_reference,
        sizes=lambda key, value, slot_mapping, *rest: {
            "tokens": bucket(len(slot_mapping)),
            "block": "x".join(map(str, rest[-2].shape[1:])),
        },
        accuracy=Accuracy.EXACT,
        samples=_samples,
        details=(
            "It is vLLM's, for caches of `[blocks, block_size, heads, D]`, which may be permuted "
            "views. A negative slot is skipped, and `key` may have more rows than `slot_mapping`."
        ),
        direct=always(write_caches),
        work=_work,
        eager=_eager,
        substitutes=_substitutes,
        valid_values=_valid_values,
        pages=lambda key, value, slots, *rest: slots[slots >= 0] // max(rest[-1].shape[1], 1),
    ),
)
