"""All that differs between vLLM's releases. Importing this needs no vLLM."""

from __future__ import annotations

import importlib.metadata
import re
from typing import Any

from torch import Tensor

TRIED = ("0.26.0", "0.32.0")
_DROPS_OUR_RUNNER = (0, 34)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def installed() -> str:
    return importlib.metadata.version("vllm")


def warning(version: str) -> str | None:
    if numbers(version) in map(numbers, TRIED):
        return None
    text = (
        f"infini-ops has not been tried with vLLM {version}. It is written for {TRIED[0]} to "
        f"{TRIED[-1]}, and tested with those two."
    )
    if numbers(version) >= _DROPS_OUR_RUNNER:
        text += " This release lacks the model runner that it builds on."
    return text


def helpers(version: str) -> list[str]:
    """Packages that fit only one another's releases."""
    ffi, grammar = ("0.1.10", "0.2.1") if numbers(version) < (0, 32) else ("0.1.11", "0.2.8")
    return [f"apache-tvm-ffi=={ffi}", f"xgrammar=={grammar}", "compressed-tensors==0.17.0"]


def cache_shape(blocks: int, block_size: int, heads: int, head_size: int) -> tuple[int, ...]:
    """For the releases that ask. Keys and values are each dense, as most vendors' kernels want."""
    return 2, blocks, block_size, heads, head_size


def cache_layouts() -> tuple[Any, ...]:
    """For the releases that do not ask. In these, a layer's block is dense."""
    from vllm.v1.kv_cache_interface import KVCacheLayout

    return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC


def cache_halves(cache: Tensor) -> tuple[Tensor, ...]:
    """The memory of the keys and of the values, each as `[blocks, elements]`."""
    if cache.dim() == 5:
        return cache.view(2, cache.shape[1], -1).unbind()
    return cache.view(len(cache), 2, -1).unbind(1)
