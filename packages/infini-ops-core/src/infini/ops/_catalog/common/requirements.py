"""What operators require of their arguments, and the errors that say so."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from infini.ops._errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError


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


def require_dtype(name: str, tensor: torch.Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ArgumentTypeError(f"`{name}` must have dtype {wanted}, not {tensor.dtype}")


def require_alike(**tensors: torch.Tensor | None) -> None:
    """They have the first's shape and floating-point dtype."""
    require_one_float_dtype(**tensors)
    shapes = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in shapes[1:]:
        require_shape(name, tensor, *shapes[0][1].shape)
