"""The writes to a paged KV cache."""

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


def _check_rows(name: str, rows: Tensor, slot_mapping: Tensor) -> None:
    if rows.shape[0] < slot_mapping.shape[0]:
        raise ArgumentValueError(f"`{name}` has fewer rows than `slot_mapping`")


def _check_dtype(name: str, cache: Tensor, kv_cache_dtype: str, rows: Tensor) -> None:
    require_choice("kv_cache_dtype", kv_cache_dtype, ("auto", *_FP8))
    dtypes = [rows.dtype] if kv_cache_dtype == "auto" else [torch.uint8, _FP8[kv_cache_dtype]]
    if cache.dtype not in dtypes:
        raise ArgumentTypeError(
            f"`{name}` has dtype {cache.dtype}, but `kv_cache_dtype` "
            f"{kv_cache_dtype!r} needs {' or '.join(map(str, dtypes))}"
        )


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
    require_one_float_dtype(key=key, value=value)
    require_indices("slot_mapping", slot_mapping, "tokens")
    require_shape("key_cache", key_cache, "blocks", "block_size", "heads", "D")
    require_shape("value_cache", value_cache, *key_cache.shape[:3], "D")
    for name, rows, scale, cache in (
        ("key", key, k_scale, key_cache),
        ("value", value, v_scale, value_cache),
    ):
        require_shape(name, rows, "tokens", *cache.shape[2:])
        _check_rows(name, rows, slot_mapping)
        _check_dtype(f"{name}_cache", cache, kv_cache_dtype, rows)
        if kv_cache_dtype != "auto":
            if scale is None or scale.numel() not in (1, rows.shape[1]):
                raise ArgumentValueError(f"fp8 needs `{name[0]}_scale`: one value, or one per head")
            require_floating(f"{name[0]}_scale", scale)
    return ()


def quantized(rows: Tensor, scale: Tensor | float, dtype: torch.dtype) -> Tensor:
    """The bytes of `rows / scale` in that fp8 type, saturated."""
    largest = _FP8_LARGEST[dtype]
    return (rows.float() / scale).clamp_(-largest, largest).to(dtype).view(torch.uint8)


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
            rows = quantized(rows, scale.to(rows.device, torch.float32).reshape(-1, 1), fp8)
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


def _distinct_slots(generator: torch.Generator, count: int, cache: Tensor) -> Tensor:
    """With some rows to skip."""
    slots = torch.full((count,), -1, device="cpu")
    chosen = shuffled(generator, cache.shape[:2].numel())[:count]
    slots[: len(chosen)] = chosen
    slots[2::64] = -1
    return slots


def _valid_values(
    generator: torch.Generator, key: Tensor, value: Tensor, slot_mapping: Tensor, *rest: Any
) -> dict[str, Any]:
    slots = _distinct_slots(generator, len(slot_mapping), rest[-1])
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


def _infer_latents(
    kv_c: Tensor, k_pe: Tensor, cache: Tensor, slot_mapping: Tensor, kind: str, scale: Any
) -> tuple[Result, ...]:
    require_one_float_dtype(kv_c=kv_c, k_pe=k_pe)
    require_indices("slot_mapping", slot_mapping, "tokens")
    require_shape("kv_c", kv_c, "tokens", "latents")
    require_shape("k_pe", k_pe, kv_c.shape[0], "rotated")
    require_shape("kv_cache", cache, "blocks", "block_size", kv_c.shape[1] + k_pe.shape[1])
    _check_rows("kv_c", kv_c, slot_mapping)
    _check_dtype("kv_cache", cache, kind, kv_c)
    if kind != "auto":
        if scale is None or scale.numel() != 1:
            raise ArgumentValueError("fp8 needs `scale`, of one value")
        require_floating("scale", scale)
    return ()


def _write_latents(
    kv_c: Tensor, k_pe: Tensor, cache: Tensor, slot_mapping: Tensor, kind: str, scale: Any
) -> None:
    parts = cache[:, :, None].split([kv_c.shape[1], k_pe.shape[1]], 3)
    write_caches(kv_c[:, None], k_pe[:, None], slot_mapping, scale, scale, kind, *parts)


def _with_latents(kv_c: Tensor, k_pe: Tensor, cache: Tensor, *rest: Any) -> tuple[Tensor]:
    _write_latents(kv_c, k_pe, cache := cache.clone(), *rest)
    return (cache,)


def _latent_samples(make: Make) -> Iterator[dict[str, Any]]:
    for latents, rotated, fp8 in ((512, 64, {}), (5, 2, {}), (32, 16, {"dtype": _FP8["fp8"]})):
        yield {
            "kv_c": make(4, latents),
            "k_pe": make(4, rotated),
            "kv_cache": make(2, 4, latents + rotated, **fp8),
            "slot_mapping": integers(make, [6, -1, 1], torch.int64),
        } | ({"kv_cache_dtype": "fp8", "scale": make(1).float().abs()} if fp8 else {})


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
    Declaration(
        "concat_and_cache_mla",
        "the cache with each token's latents, then its rotated key, in its slot, in place",
        (
            *(Parameter("kv_c"), Parameter("k_pe"), Parameter("kv_cache", mutated=True)),
            Parameter("slot_mapping"),
            Parameter("kv_cache_dtype", Kind.TEXT, "auto"),
            Parameter("scale", default=None, residence=Residence.HOST_TOO),
        ),
        infer=_infer_latents,
        reference=_with_latents,
        sizes=lambda kv_c, k_pe, cache, slots, *_: {
            "tokens": bucket(len(slots)),
            "block": "x".join(map(str, cache.shape[1:])),
        },
        accuracy=Accuracy.EXACT,
        samples=_latent_samples,
        details="It is vLLM's, for a cache of `[blocks, block_size, latents + rotated]`.",
        direct=always(_write_latents),
        work=lambda call: Work(0, 2 * stored_bytes(call["kv_c"], call["k_pe"])),
        substitutes=lambda kv_c, k_pe, cache, slots, *_: {"kv_cache": cache[: 4 * len(slots) + 1]},
        valid_values=lambda generator, kv_c, k_pe, cache, slots, *_: {
            "slot_mapping": _distinct_slots(generator, len(slots), cache),
            "scale": 0.25,
        },
    ),
)
