"""The arguments of a call under `torch.autocast`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from infini.ops import _torch_probes
from infini.ops.declare._declaration import Declaration


def _is_eligible(value: Any, device_type: str) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == device_type
    )


def autocast(declaration: Declaration, values: Sequence[Any]) -> list[Any]:
    """As in torch, a call that gives an output is left alone."""
    rule, values = declaration.autocast, list(values)
    if rule is None or not declaration.tensors(values):
        return values
    device_type = declaration.tensors(values)[0][1].device.type
    dtype = _torch_probes.autocast_dtype(device_type)
    if dtype is None or any(values[i] is not None for i in declaration.outputs(values)):
        return values
    positions = [i for i, value in enumerate(values) if _is_eligible(value, device_type)]
    if rule.widens_like and _torch_probes.is_autocast(rule.widens_like, device_type):
        dtype = torch.float32
    elif not rule.lowers:
        positions = [i for i in positions if declaration.parameters[i].name in rule.promotes]
        if positions:
            dtype = functools.reduce(torch.promote_types, [values[i].dtype for i in positions])
    for position in positions:
        if values[position].dtype is not dtype:
            values[position] = values[position].to(dtype)
    return values
