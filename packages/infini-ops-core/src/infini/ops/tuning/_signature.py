"""The coarse description of a call that one tuning result holds for."""

from __future__ import annotations

import torch

from infini.ops._operators.declaration import Kind
from infini.ops.plugin._call import Call

ALIGNMENT = 16


def misalignment(tensor: torch.Tensor) -> int:
    """In bytes."""
    try:
        return tensor.data_ptr() % ALIGNMENT
    except RuntimeError:  # The device hides its memory.
        return 0


def _layout(tensor: torch.Tensor) -> str:
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    if tensor.is_contiguous():
        layout = ""
    elif 0 in strides:
        layout = "/expanded"
    elif strides[-1] == 1:
        layout = "/rows"
    else:
        layout = "/transposed" if 1 in strides else "/strided"
    size = tensor.element_size()
    if misalignment(tensor) or any(step > 1 and step * size % ALIGNMENT for step in strides):
        layout += "/unaligned"
    return layout


def _describe(tensor: torch.Tensor, device: torch.device) -> str:
    elsewhere = "" if tensor.device == device else f"@{tensor.device.type}"
    return str(tensor.dtype).removeprefix("torch.") + _layout(tensor) + elsewhere


def signature(call: Call) -> str:
    declaration = call._declaration
    words = [f"{name}={size}" for name, size in declaration.sizes(*call.arguments).items()]
    for parameter, value in zip(declaration.canonical, call.arguments, strict=True):
        if isinstance(value, torch.Tensor):
            words.append(f"{parameter.name}={_describe(value, call.device)}")
        elif parameter.kind is Kind.TENSORS:
            kinds = sorted({_describe(tensor, call.device) for tensor in value})
            words.append(f"{parameter.name}={'+'.join(kinds)}")
        elif parameter.is_keyed and value != parameter.default:
            words.append(f"{parameter.name}={value}")
    if call.allow_tf32:
        words.append("tf32")
    if call.device.type == "cpu":
        words.append(f"threads={torch.get_num_threads()}")
    if call.extension is not None:
        words.append(f"extension={call.extension}")
    return " ".join(words)
