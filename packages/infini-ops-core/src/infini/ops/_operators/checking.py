"""The checks that all operators share, and the outputs that they allocate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from infini.ops import _torch_probes
from infini.ops._errors import (
    ArgumentIndexError,
    ArgumentTypeError,
    ArgumentValueError,
    ExecutionError,
    InfiniOpsError,
)
from infini.ops._operators.declaration import Declaration, Parameter, Residence, Result
from infini.ops._operators.sizes import span_bytes


def check(
    declaration: Declaration, values: Sequence[Any]
) -> tuple[torch.device, tuple[Result, ...]]:
    """The call's device and outputs, or an error that names the operator."""
    try:
        results = declaration.infer(*values)
        unclaimed = list(results)
        for position, is_output, switch in declaration.writable:
            name, given = declaration.parameters[position].name, values[position]
            if is_output and (switch < 0 or values[switch]):
                result = unclaimed.pop(0)
                if given is not None:
                    check_output(name, given, result)
            elif is_output and given is not None:
                flag = declaration.parameters[switch].name
                raise ArgumentValueError(f"`{name}` is given, but `{flag}` is not set")
        return device_of(declaration, values), results
    except InfiniOpsError as error:
        raise type(error)(f"`{declaration.name}`: {error}") from None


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


def _ends_with(shape: tuple[int, ...], tail: tuple[int, ...]) -> bool:
    return not tail or shape[-len(tail) :] == tail


def broadcast_shape(**shapes: Sequence[int]) -> tuple[int, ...]:
    """Of two shapes. Unlike `torch.broadcast_shapes`, names them and imports no `sympy`."""
    first, second = map(tuple, shapes.values())
    if _ends_with(first, second):
        return first
    result = [1] * max(len(first), len(second))
    for shape in shapes.values():
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                listed = " and ".join(f"`{name}` {list(sizes)}" for name, sizes in shapes.items())
                raise ArgumentValueError(f"the shapes of {listed} do not broadcast together")
    return tuple(result)


def require_broadcast(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    target = tuple(target)
    if not _ends_with(target, tuple(shape)) and (
        broadcast_shape(result=target, **{name: shape}) != target
    ):
        raise ArgumentValueError(
            f"`{name}` has shape {list(shape)}, which does not broadcast to {list(target)}"
        )


def require_floating(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point():
        raise ArgumentTypeError(f"`{name}` must have a floating-point dtype, not {tensor.dtype}")


def require_ordered(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_complex() or tensor.dtype is torch.bool:
        raise ArgumentTypeError(f"`{name}` must have a real numeric dtype, not {tensor.dtype}")


def require_rows(name: str, tensor: torch.Tensor) -> None:
    require_floating(name, tensor)
    if tensor.dim() == 0:
        raise ArgumentValueError(f"`{name}` must have at least one dimension")


def require_real(**numbers: Any) -> None:
    for name, number in numbers.items():
        if isinstance(number, complex):
            raise ArgumentTypeError(f"`{name}` must be a real number")


def require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ArgumentValueError(f"`{name}` must be one of {list(choices)}, not {value!r}")


def require_shape(name: str, tensor: torch.Tensor, *shape: int | str) -> None:
    """A string names a dimension that may have any size."""
    fits = tensor.dim() == len(shape)
    for wanted, size in zip(shape, tensor.shape):  # noqa: B905
        fits = fits and (isinstance(wanted, str) or wanted == size)
    if not fits:
        listed = ", ".join(map(str, shape))
        raise ArgumentValueError(f"`{name}` must have shape [{listed}], not {list(tensor.shape)}")


def require_indices(name: str, tensor: torch.Tensor, *shape: int | str) -> None:
    """With no `shape`, of any."""
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"`{name}` must have dtype int32 or int64, not {tensor.dtype}")
    if shape:
        require_shape(name, tensor, *shape)


def require_one_float_dtype(**tensors: torch.Tensor | None) -> None:
    (first, model), *others = tensors.items()
    assert model is not None
    require_floating(first, model)
    for name, tensor in others:
        if tensor is not None and tensor.dtype != model.dtype:
            raise ArgumentTypeError(
                f"`{name}` has dtype {tensor.dtype}, but `{first}` has {model.dtype}; convert one"
            )


def require_dimension(dim: int, tensor: torch.Tensor) -> None:
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise ArgumentIndexError(f"`dim` must be from {-rank} to {rank - 1}, not {dim}")
