"""The coarse description of a call that one tuning result holds for."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from infini.ops._native import layout_class, tensor_classes
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Kind

_MAX_REMEMBERED = 4096
_remembered_words: dict[tuple[object, ...], list[str]] = {}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(tensor: torch.Tensor, device: torch.device) -> str:
    elsewhere = "" if tensor.device == device else f"@{tensor.device.type}"
    return dtype_name(tensor.dtype) + layout_class(tensor) + elsewhere


def _setting(kind: Kind, value: Any) -> object:
    if value is None:
        return None
    if kind in (Kind.PAIR, Kind.INTEGERS):
        return ",".join(map(str, value))
    return float(value) if kind is Kind.SETTING else value


def _spell_arguments(call: Call) -> list[str]:
    words, declaration = [], call.declaration
    for parameter, value in zip(declaration.canonical, call.arguments, strict=True):
        if isinstance(value, torch.Tensor):
            words.append(f"{parameter.name}={_describe(value, call.device)}")
        elif parameter.kind is Kind.TENSORS and value is not None:
            kinds = sorted({_describe(tensor, call.device) for tensor in value})
            words.append(f"{parameter.name}={'+'.join(kinds)}")
        elif parameter.is_keyed and value != parameter.default:
            words.append(f"{parameter.name}={_setting(parameter.kind, value)}")
    return words


def _argument_words(call: Call) -> list[str]:
    """Remembered: a new shape seldom changes them."""
    arguments, declaration = call.arguments, call.declaration
    key = (declaration, tensor_classes(arguments), *map(arguments.__getitem__, declaration.keyed))
    if (words := _remembered_words.get(key)) is None:
        if len(_remembered_words) >= _MAX_REMEMBERED:
            _remembered_words.clear()
        words = _remembered_words[key] = _spell_arguments(call)
    return words


def signature(call: Call, sizes: Mapping[str, object] | None = None) -> str:
    if sizes is None:
        sizes = call.declaration.sizes(*call.arguments)
    words = [f"{name}={size}" for name, size in sizes.items()] + _argument_words(call)
    if call._rounding:
        words.append(call._rounding)
    if call._on_cpu:
        words.append(f"threads={torch.get_num_threads()}")
    if call.extension:
        words.append(f"extension={call.extension}")
    return " ".join(words)
