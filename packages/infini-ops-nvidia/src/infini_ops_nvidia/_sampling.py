"""What the sampling kernel needs torch for: a seed, a check for NaN, or settings on the GPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops.plugin import Call, Implementation

_NAME = "top_k_top_p_sampling_from_logits"
_KERNEL = ops.Config(implementation_index=0, strict=True)
_DTYPES = {
    "top_k": torch.int64,
    "top_p": torch.float32,
    "seed": torch.int64,
    "offset": torch.int64,
    "temperature": torch.float32,
    "min_p": torch.float32,
}
_SIGN = 1 << 63


def _for_kernel(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype)
    if isinstance(value, int) and dtype is torch.int64:
        return (value + _SIGN) % (2 * _SIGN) - _SIGN
    return None if value is None else float(value)


def _convert_and_sample(names: Iterable[str], *arguments: Any) -> None:
    given, logits = dict(zip(names, arguments, strict=False)), arguments[0]
    if given.pop("check_nan") and logits.isnan().any():
        raise ValueError("`logits` holds NaN")
    if given["seed"] is None:  # As slot 8 draws it. A graph advances torch's generator on replay.
        given["seed"] = torch.randint(-_SIGN, _SIGN - 1, (1,), device=logits.device)
    for name in given.keys() & _DTYPES:
        given[name] = _for_kernel(given[name], _DTYPES[name], logits.device)
    getattr(ops, _NAME)(**given, config=_KERNEL)


def _declines(call: Call) -> str | None:
    logits = call["logits"]
    if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return "takes float32, float16 and bfloat16 only"
    return None if len(logits) and logits.shape[1] <= 1 << 30 else "`logits` is empty or too wide"


def with_conversions(compiled: Implementation) -> Implementation:
    """Any other operator's is returned as it is."""
    if compiled.operator != _NAME or (library := compiled.library) is None:
        return compiled

    def prepare(call: Call, variant: str) -> Any:
        # Past `_declines`, the kernel turns down only what `_convert_and_sample` mends.
        kernel = library.prepare(call, 0, variant)
        if isinstance(kernel, str):
            return functools.partial(_convert_and_sample, call.declaration.positions)
        return kernel

    return dataclasses.replace(compiled, library=None, prepare=prepare, declines=_declines)
