"""The outputs of a call, from running plain PyTorch on tensors without data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._errors import ArgumentTypeError, UnsupportedError
from infini.ops.declare._declaration import Result

Compute = Callable[..., Sequence[Any]]


def map_tensors(change: Callable[[Tensor], Any], values: Sequence[Any]) -> list[Any]:
    # A closure that called itself would be a cycle, and keep tensors until a collection.
    def visit(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(map_tensors(change, value))
        return change(value) if isinstance(value, Tensor) else value

    return list(map(visit, values))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, values)
    return found


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run(compute: Compute, values: Sequence[Any]) -> tuple[Result, ...]:
    tensors = [tensor for tensor in _tensors(values) if not tensor.is_inference()]
    versions = [tensor._version for tensor in tensors]
    with torch.no_grad(), _torch_probes.without_autocast():
        made = compute(*values)
    if versions != [tensor._version for tensor in tensors]:
        raise ArgumentTypeError(
            "its function changes an argument; return a new tensor, or write a `Declaration`"
        )
    return tuple(Result(tensor.shape, tensor.dtype) for tensor in made)


def is_traced(values: Sequence[Any]) -> bool:
    plain = Tensor.__torch_dispatch__
    return any(type(tensor).__torch_dispatch__ is not plain for tensor in _tensors(values))


def infer_by_running(compute: Compute, values: Sequence[Any]) -> tuple[Result, ...]:
    """One that reads values runs on copies of the tensors themselves, if they have any."""
    traced = is_traced(values)
    try:
        with torch.inference_mode(False):  # Its tensors would count no changes.
            return _run(compute, values if traced else map_tensors(_without_data, values))
    except ArgumentTypeError:
        raise
    except Exception as error:
        if traced or any(tensor.is_meta for tensor in _tensors(values)):
            raise UnsupportedError(
                f"it fails on tensors without data ({error}); if the call is valid, declare it "
                "with `infer=`"
            ) from error
    with torch.inference_mode(False):
        return _run(compute, map_tensors(lambda tensor: tensor.detach().clone(), values))
