"""The checks that all operators share, and the outputs that they allocate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from infini.ops import _torch_probes
from infini.ops._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ExecutionError,
    InfiniOpsError,
    raise_as_own,
)
from infini.ops.declare._declaration import Declaration, Parameter, Residence, Result
from infini.ops.declare._sizes import span_bytes


def check(
    declaration: Declaration, values: Sequence[Any]
) -> tuple[torch.device, tuple[Result, ...]]:
    """The call's device and outputs, or an error that names the operator."""
    try:
        results = declaration.infer(*values)
        unclaimed = list(results)
        for position, is_output, switch in declaration.writable:
            name, given = declaration.parameters[position].name, values[position]
            is_on = switch < 0 or isinstance(values[switch], torch.Tensor) or values[switch]
            if is_output and is_on:
                result = unclaimed.pop(0)
                if given is not None:
                    check_output(name, given, result)
            elif is_output and given is not None:
                flag = declaration.parameters[switch].name
                raise ArgumentValueError(f"`{name}` is given, but `{flag}` is not set")
        return device_of(declaration, values), results
    except InfiniOpsError as error:
        raise type(error)(f"`{declaration.name}`: {error}") from None
    except Exception as error:
        raise_as_own(f"`{declaration.name}`", error)
        raise


def check_storage(declaration: Declaration, values: Sequence[Any]) -> None:
    for parameter, tensor in declaration.tensors(values):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ArgumentTypeError(
                f"`{declaration.name}`: `{parameter.name}` is sparse, nested or quantized; "
                "convert it to a dense tensor"
            )


def check_memory(declaration: Declaration, values: Sequence[Any]) -> None:
    """Of real tensors."""
    for parameter, tensor in declaration.tensors(values):
        room, needed = _torch_probes.bytes_from_start(tensor), span_bytes(tensor)
        if room is not None and needed > max(room, 0):
            raise ExecutionError(
                f"`{declaration.name}`: `{parameter.name}` lies outside its storage, which has "
                f"been freed or shrunk to {tensor.untyped_storage().nbytes()} bytes; restore it"
            )


def require_own_pages(declaration: Declaration, values: Sequence[Any], shift: int) -> None:
    """For caches on the host, of which the second is the first shifted by that many pages."""
    assert declaration.pages is not None
    pages = declaration.pages(*values)
    shared = pages[torch.isin(pages, pages + shift)]
    if len(shared):
        first, second = (p.name for p in declaration.parameters if p.is_paged)
        raise ArgumentValueError(
            f"`{declaration.name}`: page {int(shared[0])} of `{first}` overlaps page "
            f"{int(shared[0]) - shift} of `{second}` in memory, and the call uses both"
        )


def check_output(name: str, tensor: torch.Tensor, result: Result) -> None:
    if tuple(tensor.shape) != tuple(result.shape):
        raise ArgumentValueError(
            f"`{name}` has shape {list(tensor.shape)}, but the result has shape "
            f"{list(result.shape)}; pass that shape, or omit `{name}`"
        )
    if tensor.dtype != result.dtype and not (
        result.convertible and torch.can_cast(result.dtype, tensor.dtype)
    ):
        raise ArgumentTypeError(
            f"`{name}` has dtype {tensor.dtype}, but the result has dtype {result.dtype}; "
            f"pass that dtype, or omit `{name}`"
        )


def _is_visitor(parameter: Parameter, tensor: torch.Tensor) -> bool:
    if parameter.residence is Residence.HOST_IF_SCALAR:
        return tensor.dim() == 0 and tensor.is_cpu
    if parameter.residence is Residence.HOST_TOO:
        return tensor.is_cpu
    return parameter.residence is Residence.ANYWHERE and not tensor.is_meta


def device_of(declaration: Declaration, values: Sequence[Any]) -> torch.device:
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if len(devices) == 1 and not declaration.sequences:
        return devices.pop()
    tensors = declaration.tensors(values)
    if not tensors:
        raise ArgumentValueError("it needs at least one tensor, to tell the device")
    residents = [pair for pair in tensors if not _is_visitor(*pair)] or tensors[:1]
    first, device = residents[0][0], residents[0][1].device
    for parameter, tensor in residents[1:]:
        if tensor.device != device:
            raise ArgumentValueError(
                f"`{first.name}` is on device {device}, but `{parameter.name}` is on "
                f"{tensor.device}; move them to one device"
            )
    if device.type == "cpu":  # A copy to the host runs on its source's stream.
        return next((tensor.device for _, tensor in tensors if not tensor.is_cpu), device)
    return device


def allocate(result: Result, device: torch.device) -> torch.Tensor:
    model = result.layout_of
    if model is not None and tuple(model.shape) == tuple(result.shape):
        return torch.empty_like(model, dtype=result.dtype, device=device)
    return torch.empty(result.shape, dtype=result.dtype, device=device)
